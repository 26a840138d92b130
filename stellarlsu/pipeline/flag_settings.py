"""The constants of the quality flags. A model file stores each."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReferenceSettings:
    """The constants of the check against a reference model.

    The limits that define a suspect were chosen together on validation stars. They select
    about a tenth of ordinary survey spectra, and over 95% of stars outside the training set.

    Attributes
    ----------
    max_sigmas : float
        In errors: the difference at which the reference contradicts an estimate. Conventional.
    min_edge_margin : float
        In errors: a star is a suspect if a label, without its prior, is nearer to an end of the
        training range.
    max_relative_error : float
        In standard deviations of the training labels: a star is a suspect if an error is larger.
    max_misfit : float
        A star is a suspect if its diagnostic of that name is larger.
    max_isolation : float
        In median neighbor distances: a star is a suspect if it is more isolated.
    max_instrument_mismatch : float
        A star is a suspect if its spectrograph is more likely to be another.
    min_coverage : float
        A star is a suspect if a smaller fraction of the model's grid is fitted.
    min_log_span : float
        In the natural logarithm of wavelength: a star is a suspect if its fitted pixels span less.
    synthesis_fraction : float
        Of the way from the mean training labels to an estimate: where the two label scales are
        compared. At the estimate itself, the emulator may follow mislabeled training stars of the
        very kind that the check is to find.
    synthesis_snr : float
        The S/N per pixel that is assigned to a synthesized spectrum: that of a good observation.
    """

    max_sigmas: float = 3.0
    min_edge_margin: float = 1.25
    max_relative_error: float = 0.6
    max_misfit: float = 1.3
    max_isolation: float = 1.3
    max_instrument_mismatch: float = 0.5
    min_coverage: float = 0.8
    min_log_span: float = 0.3
    synthesis_fraction: float = 0.5
    synthesis_snr: float = 100.0


@dataclass(frozen=True)
class FlagSettings:
    """The thresholds of the flags that training does not fit.

    Attributes
    ----------
    min_snr : float
        Per pixel of the grid, or of the spectrum if its pixels are wider. Conventional.
    max_velocity : float
        In km/s. No star of the Milky Way's halo is much faster.
    max_isolation : float
        In median neighbor distances. Beyond it the errors of validation stars are too small.
    max_edge_isolation : float
        The same for a star at the edge of the label range. The 90th percentile of ordinary stars.
    max_edge_offset : float
        In formal errors: the prior offset beyond which a star at the edge is taken to lie outside
        the range. Stars that do lie at the edge have about a third of it.
    max_relative_error : float
        In standard deviations of the training labels: the error beyond which an estimate is
        uninformative if every label exceeds it, since it halves the prior variance.
    max_error_ratio : float
        In held-out mean absolute errors. One label is unconstrained if its error exceeds both this
        and the training labels' standard deviation. The second alone would flag every star of a
        model with a narrow range.
    min_coverage : float
        The fraction of the grid below which uninformative estimates are attributed to gaps.
    reference : ReferenceSettings
        Those of the check against a reference model.
    """

    min_snr: float = 10.0
    max_velocity: float = 1200.0
    max_isolation: float = 3.5
    max_edge_isolation: float = 1.2
    max_edge_offset: float = 0.35
    max_relative_error: float = 0.7
    max_error_ratio: float = 4.0
    min_coverage: float = 0.5
    reference: ReferenceSettings = field(default_factory=ReferenceSettings)
