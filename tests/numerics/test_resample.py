import numpy as np
import pytest

from stellarlsu.numerics.resample import rebin


def compute_pixel_bounds(centers, gap_indices):
    """Return midpoint bounds, except that a pixel beside a gap is symmetric about its center."""
    low, high = [], []
    for arm in np.split(centers, gap_indices + 1):
        half_steps = np.diff(arm) / 2
        low.append(arm - np.r_[half_steps[0], half_steps])
        high.append(arm + np.r_[half_steps, half_steps[-1]])
    return np.concatenate(low), np.concatenate(high)


@pytest.mark.parametrize("white", [False, True])
@pytest.mark.parametrize("pixel_ratio", [1 / 50, 1 / 7, 0.8, 1, 1.3, 7, 50])
@pytest.mark.parametrize("seed", range(4))
def test_rebin_matches_overlap_sum(seed, pixel_ratio, white):
    """``pixel_ratio`` is bin width over pixel width. Odd seeds share one grid among all rows."""
    rng, row_count = np.random.default_rng(seed), 3
    pixel_count = int(40 * max(pixel_ratio, 1) + rng.integers(40))
    gap_indices = pixel_count * np.array([1, 2]) // 3
    steps = rng.uniform(0.6, 1.4, (1 if seed % 2 else row_count, pixel_count))
    steps[:, gap_indices + 1] = rng.uniform(8, 8 + 4 * pixel_ratio, (len(steps), 2))
    grid = 5000 + steps.cumsum(axis=1)
    flux, sigma = rng.uniform(0.5, 2, (2, row_count, pixel_count))
    mask = rng.random(flux.shape) < 0.25
    flux[mask] = sigma[mask] = np.nan
    # The bins extend beyond both ends of the spectra.
    margin = 10 * pixel_ratio
    bin_count = int((np.ptp(grid) + 2 * margin) / pixel_ratio)
    edges = grid.min() - margin + pixel_ratio * rng.uniform(0.6, 1.4, bin_count).cumsum()
    rows, stretch = np.array([2, 0, 1, 2]), 1 + rng.uniform(-1e-3, 1e-3, 4)

    new_flux, new_sigma, new_mask = rebin(grid, stretch, flux, sigma, mask, edges, white, rows)

    for index, row in enumerate(rows):
        bounds = compute_pixel_bounds(grid[row % len(grid)] * stretch[index], gap_indices)
        low, high = (bound[~mask[row]] for bound in bounds)
        overlap = (np.minimum(high, edges[1:, None]) - np.maximum(low, edges[:-1, None])).clip(0)
        is_valid = overlap.sum(axis=1) >= 0.4999 * np.diff(edges)
        assert 0 < is_valid.sum() < len(is_valid)
        np.testing.assert_array_equal(new_mask[index], ~is_valid)
        overlap = overlap[is_valid]
        coverage = overlap.sum(axis=1)
        mean = overlap @ flux[row, ~mask[row]] / coverage
        filled = np.interp(np.arange(len(is_valid)), np.flatnonzero(is_valid), mean)
        np.testing.assert_allclose(new_flux[index], filled)
        variance = (overlap * (high - low if white else overlap)) @ sigma[row, ~mask[row]] ** 2
        np.testing.assert_allclose(new_sigma[index, is_valid], np.sqrt(variance) / coverage)
        assert np.isposinf(new_sigma[index, ~is_valid]).all()
