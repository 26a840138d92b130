"""Strong lines and bands: approximate profiles, and named wavelength windows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stellarlsu.numerics import Array
from stellarlsu.numerics.air import air_to_vacuum


class Line(NamedTuple):
    """A line, with a rough width (σ, in Å) and depth for an F or G star at R = 2000."""

    name: str
    species: str
    air: float
    width: float
    depth: float

    @property
    def vacuum(self) -> float:
        """The wavelength in vacuum, in Å."""
        return float(air_to_vacuum(np.array(self.air)))


# Simulated stars are drawn from this list, so any change to it changes them. Add names to WINDOWS.
LINES = (
    Line("H10", "H I", 3797.90, 3.0, 0.35),
    Line("H9", "H I", 3835.39, 3.0, 0.45),
    Line("CN 3883", "molecule", 3875.0, 8.0, 0.05),
    Line("H8", "H I", 3889.05, 3.0, 0.40),
    Line("Ca II K", "Ca II", 3933.66, 4.0, 0.70),
    Line("Ca II H", "Ca II", 3968.47, 4.0, 0.55),
    Line("Hε", "H I", 3970.07, 3.0, 0.35),
    Line("Fe I 4046", "Fe I", 4045.81, 1.1, 0.25),
    Line("Fe I 4064", "Fe I", 4063.59, 1.1, 0.20),
    Line("Fe I 4072", "Fe I", 4071.74, 1.1, 0.15),
    Line("Sr II 4078", "ion", 4077.71, 1.1, 0.20),
    Line("Hδ", "H I", 4101.74, 3.0, 0.45),
    Line("Fe I 4144", "Fe I", 4143.87, 1.1, 0.17),
    Line("Fe II 4179", "ion", 4178.86, 1.1, 0.10),
    Line("Sr II 4216", "ion", 4215.52, 1.1, 0.15),
    Line("Ca I 4227", "neutral", 4226.73, 1.2, 0.30),
    Line("Fe I 4272", "Fe I", 4271.76, 1.1, 0.20),
    Line("G band", "molecule", 4304.0, 7.0, 0.25),
    Line("Fe I 4326", "Fe I", 4325.76, 1.1, 0.20),
    Line("Hγ", "H I", 4340.47, 3.0, 0.45),
    Line("Fe I 4384", "Fe I", 4383.55, 1.2, 0.27),
    Line("Fe I 4405", "Fe I", 4404.75, 1.1, 0.18),
    Line("Mg II 4481", "ion", 4481.23, 1.1, 0.10),
    Line("Fe II 4549", "ion", 4549.47, 1.1, 0.12),
    Line("Ba II 4554", "ion", 4554.03, 1.1, 0.08),
    Line("Hβ", "H I", 4861.33, 3.0, 0.45),
    Line("Fe II 4924", "ion", 4923.92, 1.2, 0.08),
    Line("Fe I 4958", "Fe I", 4957.60, 1.2, 0.12),
    Line("Fe II 5018", "ion", 5018.44, 1.2, 0.08),
    Line("Mg b", "neutral", 5167.32, 1.3, 0.27),
    Line("Mg b", "neutral", 5172.68, 1.3, 0.25),
    Line("Mg b", "neutral", 5183.60, 1.3, 0.25),
    Line("Cr I 5208", "neutral", 5208.42, 1.3, 0.12),
    Line("Fe I 5270", "Fe I", 5269.54, 1.3, 0.20),
    Line("Fe I 5328", "Fe I", 5328.04, 1.3, 0.15),
    Line("Fe I 5371", "Fe I", 5371.49, 1.3, 0.10),
    Line("Fe I 5406", "Fe I", 5405.77, 1.3, 0.09),
    Line("Mg I 5528", "neutral", 5528.40, 1.3, 0.07),
    Line("Na D", "neutral", 5889.95, 1.4, 0.22),
    Line("Na D", "neutral", 5895.92, 1.4, 0.17),
    Line("Ca I 6122", "neutral", 6122.22, 1.4, 0.06),
    Line("Ca I 6162", "neutral", 6162.17, 1.4, 0.07),
    Line("Ba II 6497", "ion", 6496.90, 1.5, 0.07),
    Line("Hα", "H I", 6562.80, 3.0, 0.42),
    Line("O I 7774", "ion", 7774.17, 2.2, 0.05),
    Line("Na I 8195", "neutral", 8194.82, 1.8, 0.05),
    Line("Ca II triplet", "Ca II", 8498.02, 2.2, 0.20),
    Line("Ca II triplet", "Ca II", 8542.09, 2.6, 0.33),
    Line("Pa14", "H I", 8598.39, 6.0, 0.02),
    Line("Ca II triplet", "Ca II", 8662.14, 2.5, 0.30),
    Line("Pa12", "H I", 8750.47, 6.0, 0.04),
    Line("Mg I 8807", "neutral", 8806.76, 1.9, 0.07),
    Line("Pa11", "H I", 8862.78, 6.0, 0.05),
)


def build_line_templates(grid: Array) -> Array:
    """Return hot and cool normalized velocity templates, shape (2, n_pixels), on a grid in Å."""
    depth = np.zeros((2, len(grid)))
    for line in LINES:
        offset = (grid - line.vacuum) / line.width
        core = line.depth * np.exp(-0.5 * offset**2)
        is_hydrogen = line.species == "H I"
        depth[0] += core + line.depth / (1 + (offset / 3) ** 2) if is_hydrogen else 0.3 * core
        depth[1] += 0.4 * core if is_hydrogen else core
    return np.exp(-depth)


class Window(NamedTuple):
    """A line's vacuum wavelength range in Å, and the Teff range in K in which it is visible."""

    name: str
    low: float
    high: float
    min_teff: float
    max_teff: float


TeffRange = tuple[float, float]
ANY_TEFF = (0.0, np.inf)
OTHER_LINES = "the rest"

# The approximate Teff ranges, in K, in which each kind of line is visible at R = 2000.
_O, _OB, _B_AND_A, _O_TO_F = (30_000, np.inf), (10_500, np.inf), (7500, 20_000), (6500, np.inf)
_O_TO_G, _A_TO_M, _F_TO_M, _G_TO_M = (5300, np.inf), (0, 10_500), (0, 7500), (0, 5800)
_F_TO_K, _G_AND_K, _K_AND_M, _M = (4000, 7000), (4000, 5800), (0, 5000), (0, 4000)
_ION_TEFF_RANGES = {"Fe II": (6000, 15_000), "Mg II": _O_TO_F}
# Half widths in Å: a weak line at R = 2000, and the core and the wings of a hydrogen line.
_WEAK_LINE_HALF_WIDTH, _CORE_HALF_WIDTH, _WING_HALF_WIDTH = 4, 10, 40


def _make_window(name: str, low: float, high: float, teff: TeffRange) -> Window:
    """Make a window from wavelengths in air."""
    low, high = air_to_vacuum(np.array([low, high], float)).tolist()
    return Window(name, low, high, *teff)


def _make_centered_window(name: str, center: float, half_width: float, teff: TeffRange) -> Window:
    return _make_window(name, center - half_width, center + half_width, teff)


def _make_line_windows(species: str, centers: list[float], teff: TeffRange) -> list[Window]:
    return [
        _make_centered_window(f"{species} {center:.0f}", center, _WEAK_LINE_HALF_WIDTH, teff)
        for center in centers
    ]


_AIR_WAVELENGTHS = {line.name: line.air for line in LINES}
_FIRST_BALMER = ("Hα", "Hβ", "Hγ", "Hδ")
WINDOWS = (
    *(
        _make_centered_window(name, _AIR_WAVELENGTHS[name], _CORE_HALF_WIDTH, ANY_TEFF)
        for name in _FIRST_BALMER
    ),
    *(
        _make_centered_window(name, _AIR_WAVELENGTHS[name], _WING_HALF_WIDTH, _O_TO_G)
        for name in _FIRST_BALMER
    ),
    # The higher lines are so close that their wings meet.
    *(
        _make_centered_window(name, _AIR_WAVELENGTHS[name], 18, _O_TO_G)
        for name in ("H8", "H9", "H10")
    ),
    _make_centered_window("Hε", _AIR_WAVELENGTHS["Hε"], 25, _OB),
    _make_centered_window("Ca II H + Hε", _AIR_WAVELENGTHS["Ca II H"], 22, _A_TO_M),
    _make_window("Balmer jump", 3620, 3780, _O_TO_G),
    _make_window("Paschen jump", 8180, 8450, _O_TO_F),
    _make_window("Pa13–17", 8450, 8700, _O_TO_F),
    *(
        _make_centered_window(name, _AIR_WAVELENGTHS[name], _WING_HALF_WIDTH, _O_TO_F)
        for name in ("Pa12", "Pa11")
    ),
    _make_centered_window("Pa10", 9014.91, _WING_HALF_WIDTH, _O_TO_F),
    _make_centered_window("Pa9", 9229.01, _WING_HALF_WIDTH, _O_TO_F),
    *_make_line_windows(
        "He I", [3819.61, 4009.26, 4026.19, 4120.82, 4143.76, 4387.93, 4471.48], _OB
    ),
    *_make_line_windows("He I", [4713.15, 4921.93, 5015.68, 5875.62, 6678.15, 7065.19], _OB),
    *_make_line_windows("He II", [4199.83, 4541.59, 4685.70, 5411.52], _O),
    *_make_line_windows("C II", [4267.26], (14_000, 30_000)),
    *_make_line_windows("C III", [4650.25], (20_000, np.inf)),
    *_make_line_windows("Si II", [4128.05, 6347.11, 6371.37], _B_AND_A),
    *_make_line_windows("Si III", [4552.62, 4567.84], (16_000, 33_000)),
    *_make_line_windows("Si IV", [4088.86], (24_000, np.inf)),
    *(
        _make_centered_window(
            line.name, line.air, 3 * line.width, _ION_TEFF_RANGES.get(line.name[:5], _A_TO_M)
        )
        for line in LINES
        if line.species not in ("H I", "molecule") and line.name not in ("Ca II H", "Mg b")
    ),
    *_make_line_windows("Fe I", [3581.19, 3719.93, 3734.86, 3820.43, 3859.91], (0, 6500)),
    *_make_line_windows("Fe I", [4528.61, 4891.49, 4920.50, 5227.19, 8688.62], _F_TO_M),
    *_make_line_windows("Ca I", [4454.78, 6102.72, 6439.08], _F_TO_M),
    *_make_line_windows("Mg I", [4702.99], _F_TO_M),
    *_make_line_windows("Cr I", [4254.33], _F_TO_M),
    *_make_line_windows("Na I", [8183.26], _G_TO_M),
    *_make_line_windows("K I", [7664.90, 7698.96], _G_TO_M),
    # The strongest metal lines have wings in cool stars.
    _make_centered_window("Ca I 4227", _AIR_WAVELENGTHS["Ca I 4227"], 15, _K_AND_M),
    _make_centered_window("Ca II triplet", 8542.09, 20, (0, 6500)),
    _make_centered_window("Ca II triplet", 8662.14, 18, (0, 6500)),
    # Passbands of the Lick indices (Worthey et al. 1994), to the nearest Å.
    _make_window("G band", 4281, 4316, _F_TO_K),
    _make_window("Fe blend 4531", 4514, 4559, _F_TO_K),
    _make_window("Fe blend 4668", 4634, 4720, _F_TO_K),
    _make_window("Fe blend 5015", 4978, 5054, _F_TO_K),
    _make_window("Mg b", 5160, 5193, _A_TO_M),
    _make_window("Fe I 5270", 5246, 5286, _F_TO_K),
    _make_window("Fe I 5328", 5312, 5352, _F_TO_K),
    _make_window("Na D", 5877, 5909, _F_TO_M),
    # Molecular bands are named for their heads, and extend to about where the absorption ends.
    _make_window("CN 3883", 3845, 3884, _G_AND_K),
    _make_window("CN 4216", 4142, 4216, _G_AND_K),
    _make_window("CN 7895", 7895, 8100, _G_AND_K),
    _make_window("MgH 4780", 4750, 4800, (4000, 5000)),
    _make_window("MgH 5211", 5070, 5215, _K_AND_M),
    _make_window("CaH 6385", 6375, 6395, (0, 4500)),
    _make_window("CaH 6908", 6750, 7000, (0, 4500)),
    _make_window("CaOH 5540", 5500, 5560, (0, 3500)),
    _make_window("TiO 4584", 4584, 4690, _M),
    _make_window("TiO 4761", 4761, 4850, _M),
    _make_window("TiO 4954", 4954, 5070, _M),
    _make_window("TiO 5167", 5167, 5300, _M),
    _make_window("TiO 5448", 5448, 5530, _M),
    _make_window("TiO 5598", 5598, 5720, _M),
    _make_window("TiO 5847", 5847, 5994, _M),
    _make_window("TiO 6158", 6148, 6350, _M),
    _make_window("TiO 6651", 6651, 6750, _M),
    _make_window("TiO 7054", 7054, 7270, _M),
    _make_window("TiO 7589", 7589, 7850, _M),
    _make_window("TiO 8432", 8432, 8620, _M),
    _make_window("TiO 8859", 8859, 8960, _M),
    _make_window("VO 7400", 7334, 7530, (0, 3200)),
    _make_window("VO 7900", 7851, 8000, (0, 3200)),
)


def get_visible_windows(teff: TeffRange = ANY_TEFF) -> list[Window]:
    """Return the windows of the lines that stars in a range of Teff show, from blue to red."""
    visible = (
        window for window in WINDOWS if teff[0] < window.max_teff and teff[1] >= window.min_teff
    )
    return sorted(visible, key=lambda window: window.low + window.high)


def find_overlapping_lines(low: Array, high: Array, teff: TeffRange = ANY_TEFF) -> list[str]:
    """Name the lines that overlap each span of rest-frame vacuum wavelengths in Å."""
    windows = get_visible_windows(teff)
    starts, ends = np.array([(window.low, window.high) for window in windows]).T
    overlaps = (low[:, None] < ends) & (high[:, None] > starts)
    return [
        ", ".join(dict.fromkeys(windows[i].name for i in np.flatnonzero(row))) for row in overlaps
    ]


def compute_line_fractions(
    low: Array, high: Array, teff: TeffRange = ANY_TEFF
) -> Iterator[tuple[str, Array]]:
    """Yield each line that overlaps a span, and the fraction of every span that it covers.

    Where windows overlap, the narrowest takes precedence, so the fractions sum to at most 1.

    Examples
    --------
    >>> lower, upper = np.array([6560.0, 6600.0]), np.array([6570.0, 6700.0])
    >>> fractions = compute_line_fractions(lower, upper, (4500, 4500))
    >>> [(name, fraction.round(2).tolist()) for name, fraction in fractions]
    [('Hα', [1.0, 0.0])]
    """
    windows = get_visible_windows(teff)
    edges = np.unique([(window.low, window.high) for window in windows])
    interval_names = np.full(len(edges) - 1, "", object)
    for window in sorted(windows, key=lambda window: window.low - window.high):
        interval_names[(window.low <= edges[:-1]) & (edges[1:] <= window.high)] = window.name
    # A zero-width span is assigned to the window that contains it.
    high = np.maximum(high, low + 1e-6)
    for name in dict.fromkeys(window.name for window in windows):
        cumulative_width = np.concatenate(
            [[0], np.cumsum(np.diff(edges) * (interval_names == name))]
        )
        fraction = (
            np.interp(high, edges, cumulative_width) - np.interp(low, edges, cumulative_width)
        ) / (high - low)
        if fraction.any():
            yield name, fraction


def find_dominant_line(low: Array, high: Array, teff: TeffRange = ANY_TEFF) -> Array:
    """Name the line with the largest fraction of each span; `OTHER_LINES` if none overlaps."""
    names, max_fraction = np.full(len(low), OTHER_LINES, object), np.zeros(len(low))
    for name, fraction in compute_line_fractions(low, high, teff):
        names[fraction > max_fraction] = name
        max_fraction = np.maximum(max_fraction, fraction)
    return names.astype(str)


def get_line_extent(name: str, teff: TeffRange = ANY_TEFF) -> tuple[float, float, float]:
    """Return a line's center, lower and upper wavelength in Å; NaN for `OTHER_LINES`."""
    windows = [window for window in get_visible_windows(teff) if window.name == name]
    if not windows:
        return np.nan, np.nan, np.nan
    widest = max(windows, key=lambda window: window.high - window.low)
    low, high = min(window.low for window in windows), max(window.high for window in windows)
    return (widest.low + widest.high) / 2, low, high
