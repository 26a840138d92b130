"""Each transform on a Spectrum, on a grid, wavelet and level that no preset uses."""

import astropy.units as u
import numpy as np
import pywt
from astropy.nddata import InverseVariance
from scipy.ndimage import gaussian_filter1d
from spectres import spectres
from specutils import Spectrum
from specutils.manipulation import FluxConservingResampler
from timing import Comparison, build_lamost_stack, measure_seconds

from stellarlsu.transforms import MatchResolution, Normalize, Rebin, RestFrame, WaveletPacket

GRID = 10 ** np.arange(np.log10(3900), np.log10(8800), 1.3e-4) * u.AA
# A peer's time on more stars than this is extrapolated from this many.
MAX_PEER_STAR_COUNT = 500


def measure_copy_seconds(stack):
    """Time one copy of the flux, uncertainty and mask, which memory bandwidth limits."""
    arrays = stack.flux.value, stack.uncertainty.array, stack.mask
    return measure_seconds(lambda: [array.copy() for array in arrays])


def extract_star(stack, row):
    """Return one star of a stack, or a 1-D spectrum, in the form that specutils expects."""
    row = row if stack.flux.ndim == 2 else ()
    return Spectrum(
        stack.flux[row],
        stack.spectral_axis.value * u.AA,
        uncertainty=InverseVariance(stack.uncertainty.array[row]),
        mask=stack.mask[row],
        radial_velocity=stack.meta["radial_velocity"][row],
    )


def shift_with_specutils(spectra):
    star = extract_star(spectra, 0)
    star.shift_spectrum_to(redshift=0)
    return star


def rebin_with_spectres(spectra):
    star = spectra.flux.value.reshape(-1, spectra.shape[-1])[0]
    return spectres(GRID.value, spectra.spectral_axis.value / 1.0001, star, np.sqrt(abs(star)))


def rebuild_spectrum(spectra, flux, ivar):
    return Spectrum(
        flux << u.one,
        spectra.spectral_axis,
        spectral_axis_index=flux.ndim - 1,
        uncertainty=type(spectra.uncertainty)(ivar),
        mask=spectra.mask,
    )


def make_normalizer(compute_divisor):
    def normalize(spectra):
        divisor = compute_divisor(spectra)
        return rebuild_spectrum(
            spectra, spectra.flux.value / divisor, spectra.uncertainty.array * divisor**2
        )

    return normalize


def smooth_with_scipy(spectra):
    valid_mask = ~spectra.mask & (spectra.uncertainty.array > 0)
    weight = gaussian_filter1d(valid_mask.astype(spectra.flux.dtype), 1.3)
    flux = gaussian_filter1d(np.where(valid_mask, spectra.flux.value, 0), 1.3) / weight
    variance = gaussian_filter1d(
        np.where(valid_mask, 1 / spectra.uncertainty.array, 0), 1.3 / 2**0.5
    )
    return rebuild_spectrum(spectra, flux, weight**2 / variance)


def decompose_with_pywt(spectra):
    tree = pywt.WaveletPacket(spectra.flux.value, "db3", "symmetric", 7)
    return np.concatenate([node.data for node in tree.get_level(7, "freq")], axis=-1)


def compute_median(spectra):
    return np.nanmedian(np.where(spectra.mask, np.nan, spectra.flux.value), axis=-1, keepdims=True)


def compare_transforms(options):
    sizes = options.sizes
    rebin, rest_frame = Rebin(GRID), RestFrame()
    stack_transforms = {
        "Normalize, median": (Normalize("median"), "NumPy", make_normalizer(compute_median)),
        "Normalize, continuum": (
            Normalize(width=3000.0),
            "SciPy",
            make_normalizer(lambda spectra: gaussian_filter1d(spectra.flux.value, 43)),
        ),
        "MatchResolution": (MatchResolution(1100, 1800), "SciPy", smooth_with_scipy),
        "WaveletPacket": (WaveletPacket("db3", 7, "symmetric"), "PyWavelets", decompose_with_pywt),
    }
    single_spectrum = build_lamost_stack(1)[0]
    shift_seconds = measure_seconds(shift_with_specutils, single_spectrum)
    resample_seconds = measure_seconds(
        FluxConservingResampler(), extract_star(single_spectrum, 0), GRID
    )
    spectres_seconds = measure_seconds(rebin_with_spectres, single_spectrum)
    for size in sizes:
        for dtype in np.float32, np.float64:
            spectra, peer_spectra = (
                build_lamost_stack(size, dtype)[0],
                build_lamost_stack(min(size, MAX_PEER_STAR_COUNT), dtype)[0],
            )
            shape = f"{size:,} × {dtype.__name__}"
            yield Comparison(
                f"RestFrame, {shape}",
                measure_seconds(rest_frame, spectra),
                "specutils",
                size * shift_seconds,
            )
            seconds = measure_seconds(rebin, spectra)
            yield Comparison(f"Rebin, {shape}", seconds, "spectres", size * spectres_seconds)
            if size == max(sizes):
                yield Comparison(
                    f"Rebin, {shape}",
                    seconds,
                    "one copy (lower bound)",
                    measure_copy_seconds(spectra),
                    None,
                )
            chain_seconds = measure_seconds(lambda spectra=spectra: rebin(rest_frame(spectra)))
            min_speedup = 1000 if size > 1 else 2
            yield Comparison(
                f"RestFrame + Rebin, {shape}",
                chain_seconds,
                "specutils",
                size * (shift_seconds + resample_seconds),
                min_speedup,
            )
            for name, (transform, peer_name, peer) in stack_transforms.items():
                peer_seconds = (
                    measure_seconds(peer, peer_spectra) * size / min(size, MAX_PEER_STAR_COUNT)
                )
                yield Comparison(
                    f"{name}, {shape}", measure_seconds(transform, spectra), peer_name, peer_seconds
                )
