"""Updating the tree of an older format, one version at a time.

A step turns plain data into plain data. It writes every value that the older format implied as a
literal, and imports nothing from the code that predicts, so a changed default cannot reach it.
A plugin's own state is upgraded later, by its ``upgrade_state``.
"""

from typing import Any

from stellarlsu.model_file.migrations.format_1 import migrate_format_1
from stellarlsu.model_file.migrations.format_1_emulator import derive_emulator
from stellarlsu.model_file.migrations.format_2 import migrate_format_2
from stellarlsu.pipeline.fitted import FittedPipeline

# The step from format 1 to 2, then from 2 to 3.
_STEPS = (migrate_format_1, migrate_format_2)
FORMAT_VERSION = len(_STEPS) + 1


def migrate_tree(model: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the ``model`` entry of a file of format ``version``, in the current format."""
    if version < 1:
        raise ValueError(f"its format version is {version}")
    for step in _STEPS[version - 1 :]:
        model = step(model)
    return model


def complete_migration(pipeline: FittedPipeline, version: int) -> None:
    """Apply, in place, the one step that must run the model's plugins."""
    if version == 1:
        derive_emulator(pipeline)
