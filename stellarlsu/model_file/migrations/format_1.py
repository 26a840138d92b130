"""From format 1, which had a mean spectrum and components but no spectrum model, to format 2."""

from typing import Any

import numpy as np

type Tree = dict[str, Any]

# In format 1, these steps got the spectra only once their frame was known.
_FRAME_STEPS = ("stellarlsu:rest_frame", "stellarlsu:match_resolution", "stellarlsu:rebin")


def migrate_format_1(model: Tree) -> Tree:
    """Return the ``model`` entry of a format 1 file, in format 2."""
    old = model["trained"]
    summary, space = old["summary"], _migrate_value(old["space"])
    duplicates = summary["duplicate_rows"]
    examples = duplicates["examples"]
    duplicates = duplicates | {"examples": examples["items"] if "is" in examples else examples}
    trained = {
        "labels": old["labels"],
        "units": old["units"],
        "restorer": _migrate_preparation(_migrate_value(old["preparation"]), space),
        "heads": [_migrate_head(head) for head in old["heads"]],
        "space": space,
        "uncertainty": _migrate_errors(old["errors"], space["scale"]),
        "limits": {
            # Typical of format 2 on real stars, widened for a model of at most 24 components.
            "oddity": np.array([6.0, 4.0, 7.0, 8.0, 10.0, 0.15, 0.1, 650.0, 0.4]),
            "snr": 10.0,
            "apart": np.inf,
            "lonely": np.inf,
            "resolving_power": 250.0,
        },
        "summary": summary | {"duplicate_rows": duplicates},
    }
    return {"recipe": model["recipe"], "trained": trained}


def _migrate_preparation(old: Tree, space: Tree) -> Tree:
    """Take the mean and the components as one Gaussian, which does not depend on the labels yet."""
    reference, names = old["reference"], [step["name"] for step in old["transforms"]]
    split_index = next((i for i, name in enumerate(names) if name in _FRAME_STEPS), 0)
    grid, basis, variances = reference["grid"], reference["basis"].T.copy(), reference["spread"]
    label_count, bin_pixels = len(space["centre"]), 8
    block_pixels = bin_pixels * max(4, -(-len(grid) // 512))
    padded_length = len(grid) + -len(grid) % block_pixels

    def pad_to_blocks(values: Any) -> Any:
        return np.pad(values, (0, padded_length - len(values)), "edge").astype(np.float32)

    def average_blocks(values: Any) -> Any:
        return values.reshape(-1, block_pixels).mean(axis=1)

    model_variance = average_blocks(
        pad_to_blocks(np.repeat(bin_pixels * reference["scatter"], bin_pixels))
    )
    # The components' residual is largest where they themselves vary most.
    variation = pad_to_blocks(variances @ basis**2) + 1e-12
    block_variation = np.repeat(average_blocks(variation), block_pixels)
    surface = {
        "shape": np.array(
            [space["centre"], space["scale"], np.ones(label_count), np.zeros(label_count)]
        ),
        "centres": np.zeros((label_count, 0)),
        "weights": np.zeros((1 + label_count, len(basis))),
        "regions": np.zeros((1, label_count)),
        "widths": np.ones(1),
        "scatter": np.diag(variances)[None].astype(np.float32),
        "label_means": space["centre"][None].copy(),
        "label_covariances": np.diag(space["scale"] ** 2)[None],
        "candidates": space["anchors"] * space["scale"] + space["centre"],
    }
    min_lsf, median_lsf, max_lsf = old["usual_blur"]
    # Format 1 flagged a star at half the S/N of its faintest training stars.
    nominal_limits = {
        "chi2": 20.0,
        "veiling": 0.1,
        "ripple": 0.03,
        "sampling": old["sampling"]
        * np.outer([299792.458, np.sqrt(grid[0] * grid[-1])], [0.85, 1.18]),
        "variance": 20 + (1.5 / old["low_snr"]) ** 2 / model_variance,
        "blur": float(min(max(max_lsf - median_lsf, median_lsf - min_lsf), 10) + 2),
    }
    resolving_power = old["resolving_power"]
    model = {
        "grid": grid,
        "known": np.ones(len(grid), bool),
        "mean": reference["mean"],
        "basis": basis,
        "surface": surface,
        "floor": model_variance[None],
        "floor_shape": (0.5 + variation / block_variation)[: len(grid)],
        # If none was supplied, lines are two and a half pixels wide.
        "resolving_power": resolving_power
        if np.isfinite(resolving_power)
        else 0.4 / np.log(grid[1] / grid[0]),
        "knot_spacing": 5000.0,
        "shifts": _FRAME_STEPS[0] in names,
        "telluric_bands": np.zeros((0, 2)),
        "usual": nominal_limits,
        "instrument": None,
    }
    before, after = old["transforms"][:split_index], old["transforms"][split_index:]
    return {
        "before": before,
        "spectrum_model": model,
        "after": after,
        "resolving_power": resolving_power,
    }


def _migrate_errors(errors: list[Tree], scale: Any) -> Tree:
    """Keep the scatter and the noise term, and add the restoration's term for imputed spectra."""
    labels, label_count = [], len(errors)
    for old in errors:
        weights = np.zeros((7, old["weights"].shape[1]))
        weights[:2], weights[2:, 0] = old["weights"], np.log([1e-12, 1e-12, 3.0, 1.0, 1e-12])
        regions = {"centres": old["regions"], "width": old["width"]}
        blend = np.zeros(3 + len(old["regions"]))
        labels.append(
            {"regions": regions, "blend": blend, "weights": weights, "foreign_factor": 2.0}
        )
    return {
        "labels": labels,
        "blends_own": False,
        "regions": {"centres": np.zeros((1, label_count)), "width": 1.0},
        "correlations": np.eye(label_count)[None],
        "formal_share": 0.5,
        "scale_error": np.zeros(label_count),
        "instrument_error": np.array([0.05 * scale, np.ones(label_count)]),
    }


def _migrate_head(head: Tree) -> Tree:
    layout = head["layout"]
    return {
        "labels": head["labels"],
        "transforms": _migrate_value(head["transforms"]),
        "regressor": _migrate_value(head["regressor"]),
        "features": {
            "mean": layout["values"],
            "wavelength_min": layout["low"],
            "wavelength_max": layout["high"],
            "subband": layout["subband"],
            "grid": layout["wavelength"],
        },
        "selected": head["support"],
        "mean_coefficient": head["coefficient"],
        "mean_squared_coefficient": head["power"],
        "importance": head["importance"],
        "stability": head["stability"],
    }


def _migrate_value(value: Any) -> Any:
    """Convert plugins at any depth, and drop the ``is`` entry that named each record's class."""
    if isinstance(value, list):
        return [_migrate_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get("is")
    if kind == "mapping":
        return value | {"items": {key: _migrate_value(v) for key, v in value["items"].items()}}
    entries = {key: _migrate_value(item) for key, item in value.items() if key != "is"}
    if kind in ("transforms", "regressors", "readers"):
        return {
            "is": "plugin",
            "kind": kind,
            "name": entries["name"],
            "package_version": entries["version"],
            "parameters": entries["parameters"],
            "state_version": entries.get("state_version", 1),
            "state": entries["state"],
        }
    return {"is": kind} | entries if kind in ("tuple", "quantity") else entries
