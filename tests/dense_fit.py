"""The objective of docs/methods.rst, written with dense matrices and minimized by SciPy.

It shares no code with the solver. It takes the resampled pixels and the model's arrays as given.
"""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import BSpline
from scipy.optimize import least_squares
from scipy.signal import lfilter
from scipy.special import gamma, softmax
from sklearn.gaussian_process.kernels import Matern


def compute_central_differences(function, point, steps):
    """Return the Jacobian, with a row for each coordinate."""
    pairs = zip(np.diag(steps), steps, strict=True)
    return np.array([(function(point + h) - function(point - h)) / (2 * size) for h, size in pairs])


def build_taps(variance, shift, truncation):
    """Return the offsets of the source pixels, and their weights."""
    if variance < 0.5:
        offsets = np.arange(-2, 3)
        moments = [
            1,
            shift,
            shift**2 + variance,
            shift**3 + 3 * shift * variance,
            shift**4 + 6 * shift**2 * variance + 3 * variance**2,
        ]
        return offsets, np.linalg.solve(np.vander(-offsets, increasing=True).T, moments)
    radius = int(truncation * np.sqrt(variance) + abs(shift)) + 1
    offsets = np.arange(-radius, radius + 1)
    return offsets, softmax(-((offsets + shift) ** 2) / (2 * variance))


def warp_labels(emulator, labels):
    mean, std, length_scale, curvature = emulator.warp
    pairs = zip((labels - mean) / std, curvature, strict=True)
    return np.array([(1 - np.exp(-b * u)) / b if b else u for u, b in pairs]) / length_scale


def emulate_scores(emulator, labels):
    coordinates = warp_labels(emulator, labels)
    return (
        np.r_[1, coordinates, Matern(nu=2.5)([coordinates], emulator.centers.T)[0]]
        @ emulator.weights
    )


def compute_responsibilities(emulator, labels):
    distances = ((warp_labels(emulator, labels) - emulator.region_centers) ** 2).sum(axis=1)
    widths = emulator.region_widths
    return softmax(-distances / (2 * widths**2) - len(labels) * np.log(widths))


class SegmentVariances(NamedTuple):
    """What the objective holds fixed for one segment."""

    continuum: np.ndarray
    weight: np.ndarray
    outlier_variance: np.ndarray
    squared_width: float


class DenseSegment:
    """One segment's likelihood and priors. Its parameters: 8 nuisance terms, then the splines."""

    def __init__(self, fit, row):
        self.model, self.settings, data = fit.model, fit.model.settings, fit.data
        self.is_valid = ~data.mask[row]
        self.flux, self.sigma = (
            np.where(self.is_valid, a[row], 1).astype(float) for a in (data.flux, data.sigma)
        )
        self.smoothing, self.overlap = data.smoothing[row], data.overlap[row]
        self.block_pixels, pixels = fit.model.block_pixels, np.flatnonzero(self.is_valid)
        first, stop = data.first_pixel[row], data.stop_pixel[row]
        centers = (np.arange(len(self.smoothing)) + 0.5) * self.block_pixels
        self.position = np.clip(2 * (centers - first) / (stop - first) - 1, -1, 1)
        self.distortion = min((stop - first) / self.settings.prior.distortion_length, 1)
        spacing = data.knot_pixels[row]
        self.residual_fraction = max(
            1 - 8 / spacing - 3 * 8 / (stop - first), self.settings.noise.min_residual_fraction
        )
        self.relative_spacing = min(
            spacing * fit.model.layout.pixel_kms / self.settings.prior.knot_spacing_kms, 1
        )
        knots = spacing * np.arange(pixels[0] // spacing - 3, pixels[-1] // spacing + 5)
        positions = np.clip(np.arange(len(self.flux)) + 0.5, knots[3], knots[-4])
        self.splines = BSpline.design_matrix(positions, knots.astype(float), 3).toarray()
        self.initial = np.r_[
            np.zeros(8), np.full(self.splines.shape[1], np.log(np.median(self.flux[pixels])))
        ]

    def compute_model(self, rest_flux, parameters):
        shifts = np.polynomial.legendre.legval(self.position, parameters[:4])
        variances = np.polynomial.legendre.legval(self.position, parameters[4:7]) + self.smoothing
        blocks = []
        for block, (variance, shift) in enumerate(zip(variances, shifts, strict=True)):
            offsets, taps = build_taps(variance, shift, self.settings.prior.lsf_truncation)
            pixels = block * self.block_pixels + np.arange(self.block_pixels)
            blocks.append(rest_flux.take(pixels[:, None] + offsets, mode="clip") @ taps)
        return (1 - parameters[7]) * np.concatenate(blocks) + parameters[7]

    def sum_blocks(self, values):
        return values.reshape(-1, self.block_pixels).sum(axis=1)

    def average_locally(self, totals, counts):
        noise, blocks = self.settings.noise, np.arange(len(totals))
        window = np.maximum(1 - abs(blocks[:, None] - blocks) / noise.smoothing_radius, 0)
        prior_count = noise.global_scale_weight * max(counts.mean(), 1)
        return (window @ totals + prior_count * totals.sum() / counts.sum()) / (
            window @ counts + prior_count
        )

    def estimate_variances(self, rest_flux, parameters, responsibilities):
        noise, size = self.settings.noise, self.block_pixels
        continuum, model = (
            np.exp(self.splines @ parameters[8:]),
            self.compute_model(rest_flux, parameters),
        )
        residual, noise_variance = (
            (self.flux / continuum - model) * self.is_valid,
            (self.sigma / continuum) ** 2,
        )
        model_variance = np.exp(responsibilities @ np.log(self.model.model_variance)) * self.overlap
        variance = noise_variance + model_variance.repeat(size) * self.model.layout.pad(
            self.model.variance_profile
        )
        counts = self.sum_blocks(self.is_valid)
        precision = self.sum_blocks(self.is_valid / (noise_variance + model_variance.repeat(size)))
        block_variance = np.maximum(counts / (precision + 1e-300), model_variance)
        tolerated = variance + (noise.line_depth_tolerance * (1 - model)) ** 2
        mean_root = self.average_locally(self.sum_blocks((residual**2 / tolerated) ** 0.25), counts)
        scale = np.maximum(
            (mean_root / (2**0.25 * gamma(0.75) / np.sqrt(np.pi))) ** 4, noise.min_scale
        )
        outlier_variance = scale.repeat(size) * tolerated
        limits = noise.outlier_onset**2, noise.outlier_cutoff**2
        inlier = np.interp(residual**2 / outlier_variance, limits, (1, 0)) * self.is_valid
        length = max(noise.correlation_length * np.sqrt(max(parameters[4], 0)) / 8, 1)
        decay = (length - 1) / (length + 1)
        filtered = lfilter([1], [1, -decay], (inlier * residual).reshape(-1, 8).sum(axis=1))
        squares = (1 - decay**2) * (filtered**2).reshape(len(counts), -1).sum(axis=1) * (counts > 0)
        scale = self.average_locally(
            squares / block_variance / 8 / self.residual_fraction, self.sum_blocks(inlier) / 8
        )
        weight = (1 / (np.maximum(scale, noise.min_scale) * block_variance)).repeat(size)
        weight *= np.minimum(block_variance.repeat(size) / variance, 1)
        return SegmentVariances(
            continuum, weight * self.is_valid, outlier_variance, 1 + max(parameters[4], 0)
        )

    def compute_terms(self, rest_flux, parameters, fixed):
        """Return the signed square roots of this segment's terms of J."""
        noise, prior = self.settings.noise, self.settings.prior
        model = np.exp(self.splines @ parameters[8:]) * self.compute_model(rest_flux, parameters)
        residual = (self.flux - model) / fixed.continuum
        onset, cutoff = noise.outlier_onset**2, noise.outlier_cutoff**2
        squared = np.minimum(residual**2 / fixed.outlier_variance, cutoff)
        loss = squared - np.maximum(squared - onset, 0) ** 2 / (2 * (cutoff - onset))
        veiling = parameters[7] / prior.veiling_scale
        return np.r_[
            np.sign(residual) * np.sqrt(fixed.weight * fixed.outlier_variance * loss),
            parameters[1:4]
            / (prior.shift_distortion * self.distortion * np.sqrt(fixed.squared_width)),
            parameters[5:7] * [1, 2] / (prior.lsf_gradient * self.distortion * fixed.squared_width),
            veiling * np.sqrt(2 / (1 + np.hypot(1, veiling))),
            np.diff(parameters[8:], 2) * self.relative_spacing / prior.continuum_curvature,
        ]


class DenseSolution(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    nuisance: np.ndarray
    information: np.ndarray
    scatter_scale: float


def fit_dense(fit, star, labels):
    """Alternate SciPy's minimization of J with the update of its variances, from ``labels``."""
    model, prior = fit.model, fit.model.settings.prior
    emulator, mean, basis = (
        model.emulator,
        model.layout.pad(model.mean),
        model.layout.pad(model.basis),
    )
    segments = [DenseSegment(fit, row) for row in np.flatnonzero(fit.segments.star == star)]
    label_count, score_count = len(labels), len(basis)
    splits = np.cumsum([label_count, score_count, *(len(each.initial) for each in segments)])[:-1]
    vector = np.concatenate(
        [labels, emulate_scores(emulator, labels), *(each.initial for each in segments)]
    )
    precisions, scatter_scale = np.linalg.inv(emulator.score_covariances.astype(float)), 1.0

    def compute_terms(vector, variances, score_root, label_root, label_mean):
        labels, scores, *others = np.split(vector, splits)
        arguments = zip(segments, others, variances, strict=True)
        return np.concatenate(
            [
                label_root @ (labels - label_mean),
                score_root @ (scores - emulate_scores(emulator, labels)),
                *(
                    segment.compute_terms(mean + scores @ basis, parameters, fixed)
                    for segment, parameters, fixed in arguments
                ),
            ]
        )

    for _ in range(40):
        labels, scores, *others = np.split(vector, splits)
        weights = compute_responsibilities(emulator, labels)
        precision = np.tensordot(weights, precisions, 1) / scatter_scale
        label_precision = np.linalg.inv(np.tensordot(weights, emulator.label_covariances, 1))
        pairs = zip(segments, others, strict=True)
        variances = [
            segment.estimate_variances(mean + scores @ basis, parameters, weights)
            for segment, parameters in pairs
        ]
        roots = (np.linalg.cholesky(matrix).T for matrix in (precision, label_precision))
        arguments = (variances, *roots, weights @ emulator.label_means)
        result = least_squares(compute_terms, vector, x_scale="jac", ftol=1e-6, args=arguments)
        change, vector = np.sum((result.jac @ (result.x - vector)) ** 2), result.x
        # The Hessian of the scores' likelihood, as the Schur complement of the other parameters.
        jacobian = result.jac[label_count + score_count :, label_count:]
        full = jacobian.T @ jacobian
        score_block, coupling, rest = (
            full[:score_count, :score_count],
            full[score_count:, :score_count],
            full[score_count:, score_count:],
        )
        hessian = score_block - coupling.T @ np.linalg.solve(rest, coupling)
        pivots = weights @ np.linalg.diagonal(np.linalg.cholesky(precisions)) ** 2 / scatter_scale
        by_pivot = np.maximum(
            1 - pivots / np.diag(np.linalg.cholesky(hessian + precision)) ** 2, 0
        ).sum()
        freedom = min(by_pivot, np.sum(np.diag(hessian) / np.diag(hessian + precision)))
        distance = scatter_scale * np.sum(result.fun[label_count : label_count + score_count] ** 2)
        nu = prior.score_degrees_of_freedom
        scatter_scale = min((nu + distance) / (nu + freedom), prior.max_scatter_scale)
        if change < 1e-3:
            break
    else:
        raise RuntimeError(f"The dense fit did not converge: its last change in chi2 was {change}.")
    labels, scores, *others = np.split(vector, splits)
    covariance = np.linalg.inv(result.jac.T @ result.jac)[:label_count, :label_count]
    nuisance = np.array([parameters[:8] for parameters in others])
    return DenseSolution(
        labels, scores, nuisance, np.linalg.inv(covariance) - label_precision, scatter_scale
    )
