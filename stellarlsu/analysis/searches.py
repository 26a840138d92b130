"""Analyses that fit many models to spectra that are preprocessed once."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import astropy.units as u
import numpy as np
from astropy.table import QTable, vstack

from stellarlsu.core.conventions import convert_to_unit
from stellarlsu.core.progress import open_progress_bar
from stellarlsu.errors import InputError
from stellarlsu.io.labels.names import canonicalize_label
from stellarlsu.model import Model, Study
from stellarlsu.numerics import Array
from stellarlsu.plugins.settings import check_integer
from stellarlsu.selectors.lasso_lars import LassoLars
from stellarlsu.selectors.lasso_lars_bs import LassoLarsBS
from stellarlsu.transforms.wavelet_packet import WaveletPacket

_DEFAULT_TEFF_EDGES = (5200, 6000, 7500)
# With fewer stars, least squares overfits, and noise determines the selection.
_MIN_STARS, _MIN_STARS_PER_FEATURE = 20, 3


def search_wavelets(
    spectra: Any,
    labels: Any,
    wavelets: Sequence[str] = ("haar", "db4", "sym4", "sym8", "coif2", "bior2.2"),
    levels: Sequence[int] = (3, 4, 5, 6, 7),
    *,
    recipe: Model | None = None,
    validation_share: float = 0.25,
    random_state: int | None = 0,
    progress: bool | None = None,
    **keywords: Any,
) -> QTable:
    """Measure the error for each wavelet basis and level, on validation stars.

    The validation stars are excluded from selection and fitting. Exclude test stars from
    ``spectra``, since the minimum of many errors is biased low.

    Parameters
    ----------
    spectra, labels
        As in `Model.fit <stellarlsu.Model.fit>`.
    wavelets, levels : sequence, optional
        Every combination is evaluated.
    recipe : `~stellarlsu.Model`, optional
        The steps, ending in a `~stellarlsu.transforms.WaveletPacket`; by default the paper's.
    validation_share : float, optional
        The fraction of the stars to hold out.
    random_state : int, optional
        The seed of that split.
    progress : bool, optional
        Whether to show a progress bar; by default only on a terminal.
    **keywords
        ``names``, ``columns``, ``radial_velocity``, ``medium``, ``resolving_power``,
        ``wavelength_unit``, ``format`` and ``n_jobs``, as in `Model.fit <stellarlsu.Model.fit>`.

    Returns
    -------
    `~astropy.table.QTable`
        For each ``label``, ``wavelet`` and ``level``: the ``MAE`` over ``n`` validation spectra,
        its standard error ``MAE_err``, and their ``unit``. ``excess`` is the MAE minus the label's
        lowest. Its standard error, ``excess_err``, is from paired differences, so it determines
        whether a difference is significant.

    Examples
    --------
    >>> from stellarlsu.simulate import simulate_spectra
    >>> table = search_wavelets(*simulate_spectra(200), ["haar", "sym4"], [4, 5], names=["teff"])
    >>> len(table), float(table["excess"].min())
    (4, 0.0)
    """
    pairs = list(product([wavelets] if isinstance(wavelets, str) else wavelets, np.ravel(levels)))
    if not pairs:
        raise InputError(f"wavelets={wavelets!r} and levels={levels!r} must both be non-empty.")
    study = Study(spectra, labels, recipe, progress=progress, **keywords)
    validation_mask = study.select_validation_stars(validation_share, random_state)
    if not all(isinstance(study.get_last_transform(name), WaveletPacket) for name in study.names):
        raise InputError("The last transform of recipe must be a WaveletPacket for every label.")
    settings, errors = [{"wavelet": wavelet, "level": level} for wavelet, level in pairs], []
    with open_progress_bar("Searching", len(settings), progress) as advance:
        for setting in settings:
            errors.append(study.compute_recipe_errors(validation_mask, **setting))
            advance(1)
    return vstack(
        [
            _build_comparison_table(study, name, settings, [by_label[name] for by_label in errors])
            for name in study.names
        ]
    )


def search_feature_count(
    spectra: Any,
    labels: Any,
    counts: Sequence[int] = (5, 10, 15, 23, 35, 50, 62, 80, 100, 125, 150),
    *,
    n_candidates: int | None = None,
    recipe: Model | None = None,
    validation_share: float = 0.25,
    random_state: int | None = 0,
    progress: bool | None = None,
    **keywords: Any,
) -> QTable:
    """Measure the error of direct LARS and of backward elimination, by the number of features.

    Both select on the same training stars, which least squares is then fitted to. Backward
    elimination holds out a subset of those, so the validation stars favor neither method.

    Parameters
    ----------
    spectra, labels
        As in `Model.fit <stellarlsu.Model.fit>`.
    counts : sequence of int, optional
        The numbers of features. Those above half the training spectra are skipped.
    n_candidates : int, optional
        The paper's m, for all counts up to it. By default one and a half times each count.
    recipe : `~stellarlsu.Model`, optional
        Supplies the transforms; by default the paper's.
    validation_share, random_state, progress, **keywords
        As in `search_wavelets`.

    Returns
    -------
    `~astropy.table.QTable`
        For each ``label``, ``method`` ("direct" or "backward") and ``n_features``: the errors, as
        in `search_wavelets`.

    Examples
    --------
    >>> from stellarlsu.simulate import simulate_spectra
    >>> table = search_feature_count(*simulate_spectra(200), [5, 20], names=["teff"])
    >>> table["method"].tolist(), table["n_features"].tolist()
    (['direct', 'backward', 'direct', 'backward'], [5, 5, 20, 20])
    """
    feature_counts = sorted(
        {check_integer("Each item of counts", count) for count in np.ravel(counts)}
    )
    if not feature_counts:
        raise InputError("counts is empty. Give at least one number of features.")
    study = Study(spectra, labels, recipe, progress=progress, **keywords)
    validation_mask, tables = study.select_validation_stars(validation_share, random_state), []
    with open_progress_bar("Searching", len(study.names), progress) as advance:
        for label in study.names:
            training_count = np.isfinite(study.get_values(label)[~validation_mask]).sum()
            column_count = study.compute_features(label).shape[1]
            max_count = min(training_count // 2, column_count, n_candidates or np.inf)
            if feature_counts[0] > max_count:
                raise InputError(
                    f"The lowest of counts, {feature_counts[0]}, exceeds the maximum of "
                    f"{max_count} for {label}. Add stars, or lower the counts."
                )
            settings, errors = [], []
            for feature_count in (count for count in feature_counts if count <= max_count):
                selectors = {
                    "direct": LassoLars(feature_count),
                    "backward": LassoLarsBS(feature_count, n_candidates or 3 * feature_count // 2),
                }
                for method, selector in selectors.items():
                    settings.append({"method": method, "n_features": feature_count})
                    errors.append(study.compute_selector_errors(label, selector, validation_mask))
            tables.append(_build_comparison_table(study, label, settings, errors))
            advance(1)
    return vstack(tables)


def features_by_range(
    spectra: Any,
    labels: Any,
    label: str = "teff",
    edges: u.Quantity | None = None,
    *,
    recipe: Model | None = None,
    **keywords: Any,
) -> QTable:
    """Select a label's features separately in each range of Teff.

    Parameters
    ----------
    spectra, labels
        As in `Model.fit <stellarlsu.Model.fit>`. The labels must include Teff.
    label : str, optional
        The label whose features are used.
    edges : `~astropy.units.Quantity`, optional
        The temperatures between the ranges; by default the paper's 5200, 6000 and 7500 K.
    recipe : `~stellarlsu.Model`, optional
        The steps; by default the paper's.
    **keywords
        As in `search_wavelets`, except ``names``.

    Returns
    -------
    `~astropy.table.QTable`
        Each range's ``teff_min`` and ``teff_max``, and its features as in
        `Model.features <stellarlsu.Model.features>`. ``meta["edges"]`` and ``meta["n_spectra"]``
        describe all the ranges: one with fewer than three spectra per feature has no rows.

    Examples
    --------
    >>> from stellarlsu.simulate import simulate_spectra
    >>> table = features_by_range(*simulate_spectra(300), "teff", [6000] * u.K)
    >>> len(table), np.unique(table["teff_min"])
    (46, <Quantity [   0., 6000.] K>)
    """
    label = canonicalize_label(label)
    limits = [
        0.0,
        *np.unique(_DEFAULT_TEFF_EDGES if edges is None else convert_to_unit(edges, "K", "edges")),
        np.inf,
    ]
    study = Study(spectra, labels, recipe, [label, "teff"], **keywords)
    teff, labeled_mask = study.get_values("teff"), np.isfinite(study.get_values(label))
    requested_count = getattr(study.get_selector(label), "n_features_to_select", None) or 0
    min_spectrum_count = max(_MIN_STARS, _MIN_STARS_PER_FEATURE * requested_count)
    tables, counts = [], []
    for low, high in pairwise(limits):
        range_mask = (low <= teff) & (teff < high) & labeled_mask
        counts.append(int(range_mask.sum()))
        if counts[-1] < min_spectrum_count:
            continue
        table = study.build_feature_table(
            label, range_mask, (teff[range_mask].min(), teff[range_mask].max())
        )
        table.add_columns([low * u.K, high * u.K], [0, 0], ["teff_min", "teff_max"])
        del table["stability"]
        table.meta = {}
        tables.append(table)
    if not tables:
        raise InputError(
            f"No range has the {min_spectrum_count} spectra that selection needs; they have "
            f"{', '.join(map(str, counts))}. Add stars, or use fewer edges or features."
        )
    table = vstack(tables)
    table.meta = {"label": label, "edges": limits[1:-1] * u.K, "n_spectra": counts}
    table.meta["teff_range"] = [float(np.nanmin(teff)), float(np.nanmax(teff))]
    return table


def _build_comparison_table(
    study: Study, label: str, settings: list[dict[str, Any]], errors: list[Array]
) -> QTable:
    """Tabulate each setting's MAE and its excess over the lowest.

    ``errors`` holds the absolute errors of each setting, (n_stars,), on the same validation stars.
    """
    star_errors = np.array(errors)
    star_errors = star_errors[:, np.isfinite(star_errors).any(axis=0)]
    if (star_count := star_errors.shape[1]) < 2:
        raise InputError(
            f"{star_count} validation star(s) have a value of {label}, but 2 are required. "
            "Add stars, or raise validation_share."
        )
    table = QTable([{"label": label} | setting for setting in settings])
    excess = star_errors - star_errors[np.nanargmin(star_errors.mean(axis=1))]
    for name, values in {"MAE": star_errors, "excess": excess}.items():
        table[name] = values.mean(axis=1)
        table[f"{name}_err"] = values.std(axis=1, ddof=1) / np.sqrt(star_count)
        table[name].info.format, table[f"{name}_err"].info.format = ".4g", ".2g"
    table["unit"], table["n"] = study.get_error_unit(label), star_count
    return table
