"""The scale of the Gaia benchmark stars: a library's trends about it, and a model's errors on it.

Labels are log10 Teff, log g and [Fe/H], in arrays of shape (n_stars, 3) with NaN where unknown.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist


class Catalog(NamedTuple):
    """For each label, the error of one measurement and the prior σ of the catalog's offset."""

    error: tuple[float, float, float]
    offset: tuple[float, float, float]


CATALOGS = {
    "benchmark": Catalog((0.005, 0.04, 0.04), (0, 0, 0)),
    "interferometric": Catalog((0.008, 0, 0), (0.002, 0, 0)),
    "irfm": Catalog((0.006, 0, 0), (0.003, 0, 0)),
    "mann": Catalog((0.007, 0.05, 0.08), (0.002, 0.02, 0.02)),
    "brewer": Catalog((0.004, 0.06, 0.04), (0.003, 0.03, 0.05)),
    "sweetcat": Catalog((0.006, 0.12, 0.05), (0.005, 0.1, 0.03)),
    "jina": Catalog((0.009, 0.25, 0.1), (0.005, 0.1, 0.03)),
    "hypatia": Catalog((0, 0, 0.06), (0, 0, 0.1)),
}
# These were chosen by leave-one-out cross-validation on the training stars.
LENGTH_SCALES, TREND_SIGMAS = np.array([0.15, 2.0, 2.5]), np.array([0.008, 0.2, 0.1])
# The libraries' scales were set on F and G dwarfs, which show no trend. Nor can a trend be
# measured among hotter stars. Its amplitude falls to 0 over these ranges of Teff and log g.
DWARF_TEFF_RANGE, GIANT_TEFF_RANGE, GIANT_LOGG_RANGE = (4800, 5600), (5200, 6000), (3.2, 4.0)
DEGREES_OF_FREEDOM = 4
# A systematic error is measured over this fraction of a length scale. The measurements of all
# other stars count as this many more.
ERROR_KERNEL_WIDTH, GLOBAL_MEASUREMENT_COUNT = 0.6, 8
ONE_SIGMA_PROBABILITY = 0.6827


class Corrections(NamedTuple):
    """What to add to a library's labels: the trend alone, or with each star's own error."""

    trend: np.ndarray
    total: np.ndarray


def compute_distances(labels, others):
    """Return the distances in length scales, with the median for a missing label."""
    filled = (np.where(np.isnan(x), np.nanmedian(labels, axis=0), x) for x in (labels, others))
    return cdist(*(points / LENGTH_SCALES for points in filled))


def fit_corrections(labels, errors, references):
    """Compare a library's ``labels`` with ``references``, which has those of each catalog.

    Catalog c measures star i as label_i + trend(labels_i) + peculiar_i + offset_c + noise_ic. The
    trend is a Matérn 3/2 Gaussian process, and the peculiar term has Student's distribution with
    the scale ``errors``. Returns the posterior means.
    """
    teff, logg = 10 ** labels[:, 0], np.nan_to_num(labels[:, 1], nan=GIANT_LOGG_RANGE[1])
    amplitude = np.maximum(
        np.interp(teff, DWARF_TEFF_RANGE, [1, 0]),
        np.interp(teff, GIANT_TEFF_RANGE, [1, 0]) * np.interp(logg, GIANT_LOGG_RANGE, [1, 0]),
    )
    distance = np.sqrt(3) * compute_distances(labels, labels)
    kernel = np.outer(amplitude, amplitude) * (1 + distance) * np.exp(-distance)
    differences = np.array([references[name] - labels for name in CATALOGS])
    result = Corrections(*np.empty((2, *labels.shape)))
    for index, sigma in enumerate(TREND_SIGMAS):
        catalog, star = np.nonzero(np.isfinite(differences[..., index]))
        noise, offset = np.array(list(CATALOGS.values()))[catalog, :, index].T
        covariance = sigma**2 * kernel[np.ix_(star, star)] + np.diag(noise**2)
        covariance += (catalog == catalog[:, None]) * offset**2
        peculiar = np.zeros(len(labels))
        for _ in range(4):
            variance = errors[:, index] ** 2 + peculiar**2 / DEGREES_OF_FREEDOM
            solution = np.linalg.solve(
                covariance + (star == star[:, None]) * variance[star],
                differences[catalog, star, index],
            )
            peculiar = variance * np.bincount(star, solution, len(labels))
        result.trend[:, index] = sigma**2 * kernel[:, star] @ solution
        result.total[:, index] = result.trend[:, index] + peculiar
    return result


def fit_systematic_errors(labels, estimates, residuals, errors):
    """Return what must be added to ``errors`` for 68% of the residuals near ``labels`` to be in 1σ.

    The last three have a row for each reference measurement: a model's estimate, its difference
    from the reference, and their combined error without a systematic part.
    """
    kernel = np.exp(-((compute_distances(labels, estimates) / ERROR_KERNEL_WIDTH) ** 2) / 2)
    variances = np.empty(labels.shape)
    for index, excess in enumerate((residuals**2 - errors**2).T):
        order = np.argsort(excess)[: np.isfinite(excess).sum()]
        weight = np.cumsum(kernel[:, order] + GLOBAL_MEASUREMENT_COUNT / len(order), axis=1)
        rank = (weight < ONE_SIGMA_PROBABILITY * weight[:, -1:]).sum(axis=1)
        variances[:, index] = excess[order[rank]]
    return np.sqrt(np.maximum(variances, 0))
