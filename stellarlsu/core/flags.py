"""The registry of quality flags."""

from enum import IntFlag

__all__ = ["Flag"]


class Flag(IntFlag):
    """The bits of the ``flags`` column, which is 0 when nothing is wrong.

    The ``reason`` column gives the test that set each bit.

    Examples
    --------
    >>> [flag.name for flag in Flag(12)]
    ['UNLIKE_TRAINING', 'LOW_SNR']
    >>> Flag.LOW_SNR.meaning
    'The signal-to-noise ratio is low.'
    """

    NO_ESTIMATE = 1
    OUTSIDE_LABELS = 2
    UNLIKE_TRAINING = 4
    LOW_SNR = 8
    GAPS = 16
    VELOCITY_MISMATCH = 32
    LOW_RESOLUTION = 64
    UNREADABLE = 128
    PRIOR_CONFLICT = 256
    NOT_CONVERGED = 512
    COMPOSITE = 1024
    INCONSISTENT = 2048

    @property
    def meaning(self) -> str:
        """A one-sentence description of each bit that is set."""
        return " ".join(_MEANINGS[flag] for flag in self)


_MEANINGS = {
    Flag.NO_ESTIMATE: "There is no estimate; the reason column gives the cause.",
    Flag.OUTSIDE_LABELS: "The star may lie outside the training set's labels; see the reason.",
    Flag.UNLIKE_TRAINING: "The spectrum is an outlier from the training spectra; see the reason.",
    Flag.LOW_SNR: "The signal-to-noise ratio is low.",
    Flag.GAPS: "The observed wavelength coverage is too small to constrain the labels.",
    Flag.VELOCITY_MISMATCH: "The supplied velocity contradicts the measured one, which is used.",
    Flag.LOW_RESOLUTION: "The resolving power is too low for the errors to be valid.",
    Flag.UNREADABLE: "The file could not be read.",
    Flag.PRIOR_CONFLICT: "A prior contradicts the spectrum; the estimate still uses both.",
    Flag.NOT_CONVERGED: "The spectrum fit reached its iteration limit before its stopping rule.",
    Flag.COMPOSITE: "The spectrum has light from a second source: a companion, or moonlight.",
    Flag.INCONSISTENT: "The segments or wavelength regions of the spectrum give different labels.",
}
