"""Finding spectra of the same star that do not share a name.

A split with a star on both sides rewards a model for memorizing its noise, its peculiarities and
the error of its labels, so held-out errors come out several times too small. Each test here gives
pairs of rows, and the connected components of those pairs are the stars.
"""

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from stellarlsu.numerics import Array
from stellarlsu.numerics.subspace import compute_leading_directions
from stellarlsu.training.label_clusters import pair_clustered_labels

# Identical labels count only if chance explains at most this fraction of such coincidences.
_MAX_CHANCE_FRACTION = 0.05
# Spectra at one position whose labels scatter by more than this fraction of all the stars' scatter
# are different stars, in files that give the telescope's pointing or a placeholder.
_MAX_RELATIVE_SCATTER = 0.5
# With this many pixels, unrelated residuals correlate by about 0.03.
_MAX_PIXELS = 1024
_MAX_BASIS_SPECTRA = 2000
# Enough principal components for what stars have in common; fewer if the stars are few.
_MAX_COMPONENTS, _STARS_PER_COMPONENT = 20, 10
# The components that tell stars apart: about as many as the parameters that shape a spectrum.
_LEADING_COMPONENTS = 5
# Noise alone exceeds this variance ratio about once in a thousand pairs, with five components.
_MAX_VARIANCE_RATIO = 4.0
# If under this fraction of the spectra with similar labels fails that test, those are visits too.
_MAX_UNMATCHED_FRACTION = 0.25
# Different stars of LAMOST, MILES and Indo-US that pass that test correlate by under 0.8. A copy
# with as much noise again correlates by 0.5, so weaker matches count if they are far more common
# than in those libraries, where they involve up to 7% of the spectra.
_CERTAIN_CORRELATION, _MIN_CORRELATION, _MAX_FALSE_MATCH_FRACTION = 0.8, 0.4, 0.2
# The false matches that a small sample can have beyond that fraction.
_FALSE_MATCH_ALLOWANCE = 20
# Each spectrum is compared with at least this many that follow it along a component.
_NEIGHBOR_COUNT = 256


def group_repeats(names: Array, labels: Array, flux: Array, positions: Array | None) -> Array:
    """Return the index of each spectrum's star, merging named stars that prove to be one.

    Parameters
    ----------
    names : ndarray, (n_spectra,)
        Each spectrum's star, according to the table and the files.
    labels : ndarray, (n_spectra, n_labels)
        As the table has them, NaN where missing.
    flux : ndarray, (n_spectra, n_pixels)
        On one grid, without gaps.
    positions : ndarray, (n_spectra,), or None
        An index for each position on the sky; -1 if unknown.
    """
    star_index = np.unique(names, return_inverse=True)[1]
    spectra = _Decomposition(flux)
    pairs = [
        _pair_by_labels(star_index, labels, spectra),
        _pair_by_similar_labels(labels, spectra),
        spectra.pair_copies(),
    ]
    if positions is not None:
        pairs.append(_pair_by_position(positions, labels))
    first, second = star_index[np.hstack(pairs)]
    shape = (star_index.max() + 1,) * 2
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=shape)
    return connected_components(graph, directed=False)[1][star_index]


def count_ungrouped_repeats(labels: Array, groups: Array) -> int:
    """Count the spectra that nearly share their labels with others, but a group with none of them.

    They are probably visits that `group_repeats` missed, and they leak between the folds.
    """
    first, second = pair_clustered_labels(labels)
    return len(np.setdiff1d(first, first[groups[first] == groups[second]]))


class _Decomposition:
    """Spectra as scores on their principal components, and residuals."""

    def __init__(self, flux: Array) -> None:
        # Decimating, unlike averaging, keeps the noise that identifies a copy.
        pixels = flux[:, :: -(-flux.shape[1] // _MAX_PIXELS)].astype(np.float32)
        pixels /= np.maximum(np.linalg.norm(pixels, axis=1, keepdims=True), 1e-30)
        pixels -= pixels.mean(axis=0)
        count = min(
            _MAX_COMPONENTS, _LEADING_COMPONENTS + min(pixels.shape) // _STARS_PER_COMPONENT
        )
        subsample = pixels[:: 1 + len(pixels) // _MAX_BASIS_SPECTRA]
        basis = compute_leading_directions(subsample, count)
        # Whiten the pixels, or the leading components would follow the noisiest.
        noise = np.std(subsample - subsample @ basis.T @ basis, axis=0)
        pixels /= np.maximum(noise, np.median(noise) + 1e-30)
        basis = compute_leading_directions(subsample, count)
        scores = pixels @ basis.T
        for start in range(0, len(pixels), _NEIGHBOR_COUNT):
            rows = slice(start, start + _NEIGHBOR_COUNT)
            pixels[rows] -= scores[rows] @ basis
            # Unclipped, a sky line or a bad column that many spectra share would dominate.
            limit = 4 * np.median(abs(pixels[rows]), axis=1, keepdims=True)
            np.clip(pixels[rows], -limit, limit, out=pixels[rows])
        self.scores, self.residuals = scores, pixels
        self.squared_norms = np.einsum("ij,ij->i", pixels, pixels)

    def compute_variance_ratio(
        self, first: Array, second: Array, dot_products: Array, count: int = _LEADING_COMPONENTS
    ) -> Array:
        """Return pairs' mean squared difference on ``count`` components, over that per pixel.

        Noise gives about 1. Similar but different stars give far more.
        """
        total = self.squared_norms[first] + self.squared_norms[second]
        # The floor covers the rounding of single precision, for exact copies.
        noise = np.maximum(total - 2 * dot_products, 1e-5 * total + 1e-30) / self.residuals.shape[1]
        difference = self.scores[first, :count] - self.scores[second, :count]
        return (difference**2).mean(axis=1) / noise

    def compare_pairs(self, pairs: Array) -> Array:
        """Return `compute_variance_ratio` for pairs of rows, shape (2, n_pairs)."""
        dot_products = np.array([self.residuals[i] @ self.residuals[j] for i, j in pairs.T])
        # In a small sample, all but the very first components follow its noise, and overstate it.
        count = min(_LEADING_COMPONENTS, 1 + len(self.residuals) // 50)
        return self.compute_variance_ratio(pairs[0], pairs[1], dot_products, count)

    def pair_copies(self) -> Array:
        """Return the pairs, shape (2, n_pairs), that share their residual and differ by noise.

        Copies have nearly equal scores, so only neighbors along the first two are compared.
        """
        matches = [
            self._find_best_matches(order[start : start + 2 * _NEIGHBOR_COUNT])
            for order in np.argsort(self.scores.T[:2])
            for start in range(0, len(order), _NEIGHBOR_COUNT)
        ]
        pairs, correlation = map(np.hstack, zip(*matches, strict=True))
        max_false = _MAX_FALSE_MATCH_FRACTION * len(self.residuals) + _FALSE_MATCH_ALLOWANCE
        if len(np.unique(pairs)) > max_false:
            return pairs
        return pairs[:, correlation > _CERTAIN_CORRELATION]

    def _find_best_matches(self, rows: Array) -> tuple[Array, Array]:
        """Pair each leading row with its best later match, which links any number of copies."""
        residuals, norms = self.residuals[rows], np.sqrt(self.squared_norms[rows])
        dot_products = residuals[:_NEIGHBOR_COUNT] @ residuals.T
        correlation = np.triu(dot_products / (np.outer(norms[:_NEIGHBOR_COUNT], norms) + 1e-30), 1)
        i, j = np.nonzero(correlation > _MIN_CORRELATION)
        differ = (
            self.compute_variance_ratio(rows[i], rows[j], dot_products[i, j]) > _MAX_VARIANCE_RATIO
        )
        correlation[i[differ], j[differ]] = 0
        best, best_correlation = correlation.argmax(axis=1), correlation.max(axis=1)
        matched = np.flatnonzero(best_correlation > _MIN_CORRELATION)
        return np.stack([rows[matched], rows[best[matched]]]), best_correlation[matched]


def _pair_by_labels(star_index: Array, labels: Array, spectra: _Decomposition) -> Array:
    """Pair stars with identical labels, unless rounding or a grid would make many identical."""
    distinct, first_rows, inverse = np.unique(
        np.nan_to_num(labels, nan=np.inf), axis=0, return_index=True, return_inverse=True
    )
    inverse = inverse.ravel()
    rows = np.flatnonzero(star_index != star_index[first_rows[inverse]])
    pairs = np.stack([rows, first_rows[inverse[rows]]])
    if not len(rows):
        return pairs
    match_rate = len(np.unique(inverse[rows])) / len(distinct)
    significant = _count_chance_matches(distinct)[inverse[rows]] < _MAX_CHANCE_FRACTION * match_rate
    ratio = spectra.compare_pairs(pairs)
    # However coarse the labels, they identify repeats if most recur, and with the same spectrum.
    mostly_repeats = match_rate > 0.5 and np.mean(ratio <= _MAX_VARIANCE_RATIO) > 0.9
    return pairs[:, significant | mostly_repeats]


def _pair_by_similar_labels(labels: Array, spectra: _Decomposition) -> Array:
    """Pair spectra that differ by their noise, and whose labels are too similar for chance."""
    pairs = pair_clustered_labels(labels)
    is_match = spectra.compare_pairs(pairs) <= _MAX_VARIANCE_RATIO
    rows, nearest_pairs = np.unique(pairs[0], return_index=True)
    is_unmatched = ~np.isin(rows, pairs[0, is_match])
    if is_unmatched.sum() < _MAX_UNMATCHED_FRACTION * len(rows):
        is_match[nearest_pairs[is_unmatched]] = True
    return pairs[:, is_match]


def _count_chance_matches(distinct: Array) -> Array:
    """Return the expected number of stars that match each row, if labels were independent."""
    expected = np.full(len(distinct), float(len(distinct)))
    for column in distinct.T:
        valid = np.isfinite(column)
        values, inverse, counts = np.unique(column[valid], return_inverse=True, return_counts=True)
        if len(values) < 2:
            continue
        # A value matches as often as other stars have it, or as its rounding allows.
        low, high = np.quantile(column[valid], [0.1, 0.9])
        rounding_rate = (step := np.diff(values).min()) / (high - low + step)
        expected[valid] *= np.maximum((counts[inverse] - 1) / len(distinct), rounding_rate)
    return expected


def _pair_by_position(positions: Array, labels: Array) -> Array:
    """Pair spectra at one position on the sky, if their labels could be one star's."""
    rows = np.flatnonzero(positions >= 0)
    _, first_rows, inverse = np.unique(positions[rows], return_index=True, return_inverse=True)
    position_count = len(first_rows)
    is_one_star = np.ones(position_count, bool)
    for column in labels.T:
        valid = np.isfinite(column[rows])
        if not valid.any():
            continue
        values, indices = column[rows[valid]], inverse[valid]
        counts = np.maximum(np.bincount(indices, minlength=position_count), 1)
        mean = np.bincount(indices, values, position_count) / counts
        variance = np.bincount(indices, (values - mean[indices]) ** 2, position_count) / counts
        is_one_star &= variance <= _MAX_RELATIVE_SCATTER**2 * np.nanvar(column)
    return np.stack([rows, rows[first_rows[inverse]]])[:, is_one_star[inverse]]
