"""The state of a trained model, and the step from raw estimates to final ones."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stellarlsu.core.flags import Flag
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.pipeline.correction import Correction, Covariates
from stellarlsu.pipeline.covariance import compute_covariance
from stellarlsu.pipeline.estimator import LabelEstimator
from stellarlsu.pipeline.flags import FlagLimits, QualityFlags, compute_flags
from stellarlsu.pipeline.label_space import LabelSpace
from stellarlsu.pipeline.label_spec import LabelSpec
from stellarlsu.pipeline.preprocessing import PreprocessedSpectra, Preprocessor
from stellarlsu.pipeline.raw_estimates import RawEstimates, Regression
from stellarlsu.pipeline.settings import PriorSettings, SynthesisSettings
from stellarlsu.pipeline.uncertainty import Uncertainty


class Estimates(NamedTuple):
    """A batch's labels on the fitted scale, (n_stars, n_labels), with covariances and flags."""

    values: Array
    covariance: Array
    flags: QualityFlags
    systematic_fraction: Array
    """The fraction of each variance that similar stars share."""


@dataclass
class FittedPipeline:
    """The state of a trained model, which is what its file holds.

    Attributes
    ----------
    labels : list of LabelSpec
        In the order of the result table.
    preprocessor : Preprocessor
        The spectrum model and the shared transforms.
    estimators : list of LabelEstimator
        The steps that follow, each for one label or several.
    space : LabelSpace
        The region that the training labels cover.
    uncertainty : Uncertainty
        The blend of the regression with the fit, and the errors.
    limits : FlagLimits
        Those of the flags.
    summary : dict
        Counts of the training stars, and each label's range and held-out error.
    corrections : list of Correction
        One for each calibration, applied in order.
    """

    labels: list[LabelSpec]
    preprocessor: Preprocessor
    estimators: list[LabelEstimator]
    space: LabelSpace
    uncertainty: Uncertainty
    limits: FlagLimits
    summary: dict[str, Any]
    corrections: list[Correction] = field(default_factory=list)
    prior_settings: PriorSettings = field(default_factory=PriorSettings)
    synthesis_settings: SynthesisSettings = field(default_factory=SynthesisSettings)

    @property
    def label_names(self) -> list[str]:
        """The names of `labels`."""
        return [label.name for label in self.labels]

    @property
    def grid(self) -> Array:
        """The wavelengths of preprocessed spectra, in Å."""
        return self.preprocessor.spectrum_model.grid

    @cached_property
    def regression(self) -> Regression:
        """The estimators, as one step."""
        return Regression(self.label_names, self.estimators, self.preprocessor)

    def get_label_index(self, name: str) -> int:
        """Return a label's index in `labels`, or raise an `InputError` that lists them."""
        if name not in (names := self.label_names):
            raise InputError(f"The model has no label {name!r}. It has: {', '.join(names)}.")
        return names.index(name)

    def get_estimator(self, name: str) -> tuple[LabelEstimator, int]:
        """Return the estimator of a label, and the label's index within it."""
        self.get_label_index(name)
        estimator = next(each for each in self.estimators if name in each.labels)
        return estimator, estimator.labels.index(name)

    def compute_estimates(self, spectra: PreprocessedSpectra, raw: RawEstimates) -> Estimates:
        """Blend raw estimates, add errors and flags, and apply the calibrations."""
        values = self.uncertainty.blend_estimates(raw, self.space)
        finite = np.where(np.isfinite(values), values, self.space.center)
        variances = self.uncertainty.compute_variances(raw, finite, self.space)
        correlation = self.uncertainty.compute_correlation(
            self.space.standardize(finite), raw.fit.covariance
        )
        regressor_flags = np.zeros(len(values), np.int32)
        for estimator in self.estimators:
            estimator_errors, estimator_flags = estimator.predict_errors_and_flags(
                spectra.batch, spectra.noise
            )
            if estimator_errors is not None:
                columns = list(map(self.get_label_index, estimator.labels))
                variances.statistical[:, columns] = estimator_errors**2
            if estimator_flags is not None:
                regressor_flags |= estimator_flags
        corrected = finite
        for correction in self.corrections:
            variances, correlation = correction.correct_errors(
                corrected, raw.fit.snr, variances, correlation
            )
            covariates = Covariates.from_raw_estimates(raw)
            corrected = corrected + correction.compute_shift(corrected, covariates)
        covariance = compute_covariance(correlation, np.sqrt(variances.total))
        # The range is on the training scale, and a known offset does not put a star outside it.
        shift = corrected - finite
        tolerance = np.sqrt(variances.total + shift**2)
        flags = compute_flags(spectra, finite, tolerance, self.labels, self.space, self.limits)
        if regressor_flags.any():
            for flag in Flag:
                flags.add(flag, regressor_flags & flag.value > 0, f"The regressor set {flag.name}.")
        return Estimates(values + shift, covariance, flags, variances.systematic_fraction)

    def invert_corrections(self, values: Array) -> Array:
        """Move fitted-scale labels from the calibration stars' scale to the training stars'."""
        for correction in reversed(self.corrections):
            values = correction.invert_shift(values, self.preprocessor.spectrum_model)
        return values
