"""The `Model` facade. Code outside this package imports only what is listed here."""

from stellarlsu.model.model import Model
from stellarlsu.model.predictor import Predictor
from stellarlsu.model.presets import PRESETS, get_preset
from stellarlsu.model.recipe import edit_transforms
from stellarlsu.model.result_table import ASSUMED_VACUUM, STACK_SIZE, ResultLayout
from stellarlsu.model_file.file import is_model, locate_model
from stellarlsu.pipeline.label_spec import LabelSpec
from stellarlsu.pipeline.results import ResultRows
from stellarlsu.training.plans import NO_SELECTOR, is_per_label, resolve_selector
lazy from stellarlsu.model.study import Study

__all__ = [
    "ASSUMED_VACUUM",
    "NO_SELECTOR",
    "PRESETS",
    "STACK_SIZE",
    "LabelSpec",
    "Model",
    "Predictor",
    "ResultLayout",
    "ResultRows",
    "Study",
    "edit_transforms",
    "get_preset",
    "is_model",
    "is_per_label",
    "locate_model",
    "resolve_selector",
]
