"""A model's description, as text for a terminal and as HTML for a notebook."""

import html
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from stellarlsu.errors import StellarLSUError
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.training.plans import is_per_label, resolve_selector
from stellarlsu.training.rejections import describe_rejection


def format_text(steps: dict[str, Any], pipeline: FittedPipeline | None) -> str:
    """Describe a recipe's steps, and the pipeline if it is trained, in aligned lines."""
    title, entries = _describe_model(steps, pipeline)
    width = max(map(len, entries))
    return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in entries.items())])


def format_html(steps: dict[str, Any], pipeline: FittedPipeline | None) -> str:
    """Return the content of `format_text` as an HTML table."""
    title, entries = _describe_model(steps, pipeline)
    format_cell = '<{0} style="text-align: left">{1}</{0}>'.format
    rows = "".join(
        f"<tr>{format_cell('th', html.escape(name))}{format_cell('td', html.escape(text))}</tr>"
        for name, text in entries.items()
    )
    return f"<table><caption>{title}</caption>{rows}</table>"


def _describe_model(
    steps: dict[str, Any], pipeline: FittedPipeline | None
) -> tuple[str, dict[str, str]]:
    with suppress(StellarLSUError):  # An invalid recipe can still be shown.
        steps = steps | {"selector": resolve_selector(steps["selector"], steps["regressor"])}
    entries = {name: _format_step(step) for name, step in steps.items() if step is not None}
    if pipeline is None:
        return "Model, not trained", entries
    grid = pipeline.grid
    entries["range"] = f"{grid[0]:.0f} to {grid[-1]:.0f} Angstrom in {len(grid)} pixels"
    entries |= _describe_spectrum_model(pipeline) | _describe_labels(pipeline)
    entries |= _describe_training(pipeline.summary) | _describe_calibration(pipeline)
    title = f"Model, trained on {pipeline.summary['stars']} spectra"
    return title, {name: text for name, text in entries.items() if text}


def _format_step(step: Any) -> str:
    if is_per_label(step):
        texts = (f"{label}: {_format_step(each)}" for label, each in sorted(step.items()))
        return "{" + "; ".join(texts) + "}"
    if isinstance(step, Mapping):
        parameters = ", ".join(
            f"{key}={value!r}" for key, value in sorted(step.items()) if key != "name"
        )
        return _format_step(step["name"]) + (f"({parameters})" if parameters else "")
    if isinstance(step, list):
        return " > ".join(map(_format_step, step))
    return step.removeprefix("stellarlsu:") if isinstance(step, str) else repr(step)


def _describe_spectrum_model(pipeline: FittedPipeline) -> dict[str, str]:
    model, anchors = pipeline.preprocessor.spectrum_model, pipeline.space.anchors
    fitted = "velocity, " * model.fits_velocity + "line width, continuum and bad pixels"
    gaps = {
        "telluric bands": len(model.telluric_bands),
        "unknown pixels": (~model.trained_mask).sum(),
    }

    def format_blend_weights(imputation: float) -> str:
        ones = np.ones(len(anchors))
        weights = pipeline.uncertainty.compute_blend_weights(anchors, imputation * ones, ones)
        return ", ".join(f"{weight:.0%}" for weight in weights.mean(axis=0))

    native = format_blend_weights(0.0) if pipeline.uncertainty.blends_native else "0%"
    imputed = format_blend_weights(1.0)
    blend = imputed if model.is_pooled else f"{native} ({imputed} on other spectrographs)"
    return {
        "spectrum model": (
            f"{len(model.basis)} components at R = {model.resolving_power:.0f}; fits {fitted}"
        ),
        "not fitted": ", ".join(f"{count} {name}" for name, count in gaps.items() if count),
        "blend": f"the fit's own labels count {blend}",
    }


def _describe_labels(pipeline: FittedPipeline) -> dict[str, str]:
    entries = {}
    for label in pipeline.labels:
        summary = pipeline.summary["labels"][label.name]
        estimator, index = pipeline.get_estimator(label.name)
        missing = f" ({summary['missing']} lack it)" if summary["missing"] else ""
        entries[label.name] = (
            f"{summary['min']:.4g} to {label.format_value(summary['max'], '.4g')}, "
            f"{summary['stars']} stars{missing}, {estimator.active_mask[index].sum()} features, "
            f"held-out MAE {label.format_value(summary['held_out_mae'], '.3g')}"
        )
    return entries


def _format_rejections(summary: Mapping[str, Any]) -> str:
    return ", ".join(describe_rejection(*item) for item in summary["left_out"].items())


def _describe_training(summary: Mapping[str, Any]) -> dict[str, str]:
    entries = {"spectra left out": _format_rejections(summary)}
    for name, source in summary.get("sources", {}).items():
        offsets = [f"{label} {value:+.2g}" for label, value in source["offsets"].items() if value]
        entries[f"source {name}"] = (
            f"{source['stars']} {'synthetic ' * source['synthetic']}spectra"
            + (f"; offsets on the fitted scale: {', '.join(offsets)}" if offsets else "")
        )
    if summary.get("synthetic"):
        entries["synthetic"] = "a real star's errors include the mismatch of the models"
    if summary["unused_rows"]:
        entries["label rows unused"] = str(summary["unused_rows"])
    if repeat_count := summary.get("repeats"):
        entries["unnamed repeats"] = f"{repeat_count} spectra, kept with their star in every split"
    merged, conflicting, examples = (
        summary["duplicate_rows"][key] for key in ("merged", "conflicting", "examples")
    )
    if merged or conflicting:
        suffix = f" (such as {', '.join(examples)})" if examples else ""
        entries["duplicate rows"] = f"{merged} merged, {conflicting} in conflict and unused{suffix}"
    return entries


def _describe_calibration(pipeline: FittedPipeline) -> dict[str, str]:
    """Describe the last calibration, if there is one."""
    if (summary := pipeline.summary.get("calibration")) is None:
        return {}
    text = f"on {summary['stars']} stars at R = {summary['resolving_power']:.0f}"
    if earlier_count := len(pipeline.corrections) - 1:
        text += f", after {earlier_count} earlier calibration{'s' * (earlier_count > 1)}"
    if rejections := _format_rejections(summary):
        text += f"; other spectra: {rejections}"
    entries = {"calibrated": text}
    for label in pipeline.labels:
        if scores := summary["labels"].get(label.name):
            before, after = (
                label.format_value(scores[key], ".3g") for key in ("mae_before", "mae_after")
            )
            entries[f"calibrated {label.name}"] = (
                f"{scores['stars']} stars, left-out MAE {before} before, {after} after"
            )
    return entries
