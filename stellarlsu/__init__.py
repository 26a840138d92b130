"""Stellar Teff, log g and [Fe/H] from spectra, with models that an astronomer can read."""

from stellarlsu._version import __version__ as __version__
lazy import stellarlsu.analysis as analysis
lazy import stellarlsu.errors as errors
lazy import stellarlsu.plots as plots
lazy import stellarlsu.plugins as plugins
lazy import stellarlsu.regressors as regressors
lazy import stellarlsu.selectors as selectors
lazy import stellarlsu.transforms as transforms
lazy from stellarlsu.analysis.comparison import compare_selectors
lazy from stellarlsu.analysis.evaluation import evaluate
lazy from stellarlsu.core.flags import Flag
lazy from stellarlsu.io.labels import read_labels
lazy from stellarlsu.io.reading import read
lazy from stellarlsu.model import Model
lazy from stellarlsu.survey.run import predict_survey

__all__ = [
    "Flag",
    "Model",
    "analysis",
    "compare_selectors",
    "errors",
    "evaluate",
    "plots",
    "plugins",
    "predict_survey",
    "read",
    "read_labels",
    "regressors",
    "selectors",
    "transforms",
]
