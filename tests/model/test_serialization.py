"""Serialization from type annotations, and the schema that is derived from them."""

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from stellarlsu.model_file import migrations
from stellarlsu.model_file.schema import build_schema, format_schema
from stellarlsu.model_file.serialization import decode_record, encode_record
from stellarlsu.model_file.storage import SCHEMA_PATH
from stellarlsu.numerics import Array


class Tolerances(NamedTuple):
    step: float = 0.5
    max_iterations: int = 7


class Pair[T](NamedTuple):
    first: T
    second: T


@dataclass(frozen=True)
class Stage:
    weights: Array
    tolerances: Tolerances = field(default_factory=Tolerances)


@dataclass(frozen=True)
class Chain:
    stages: list[Stage]
    fallback: Stage | None
    bounds: Pair[Tolerances]


def make_chain(fallback=None):
    stages = [Stage(np.eye(2)), Stage(np.ones(3), Tolerances(0.1, 2))]
    return Chain(stages, fallback, Pair(Tolerances(1.0), Tolerances(2.0)))


@pytest.mark.parametrize("fallback", [None, Stage(np.zeros(1))])
def test_nested_records_round_trip(fallback):
    tree = encode_record(chain := make_chain(fallback), Chain)
    assert tree["stages"][1]["tolerances"] == {"step": 0.1, "max_iterations": 2}
    assert repr(decode_record(tree, Chain)) == repr(chain)


def test_missing_entry_is_not_replaced_by_default():
    tree = encode_record(make_chain(), Chain)
    del tree["stages"][1]["tolerances"]["step"]
    with pytest.raises(ValueError, match="/stages/1/tolerances/step is missing"):
        decode_record(tree, Chain)


def test_unknown_entry_is_rejected():
    with pytest.raises(ValueError, match="/damping is unknown"):
        decode_record({"step": 1.0, "max_iterations": 1, "damping": 0.1}, Tolerances)


def test_schema_file_matches_records():
    assert SCHEMA_PATH.read_text("utf-8") == format_schema(), (
        "Run python -m stellarlsu.model_file.schema, and add a migration if the format is released."
    )


def test_every_setting_is_documented():
    definitions = build_schema()["definitions"]
    settings = [schema for name, schema in definitions.items() if name.endswith("Settings")]
    assert settings
    for schema in settings:
        assert [
            name for name, entry in schema["properties"].items() if "description" not in entry
        ] == []


@pytest.mark.parametrize("step", [*range(1, migrations.FORMAT_VERSION), "2_spectrum_model"])
def test_migration_imports_nothing_from_package(step):
    source = Path(migrations.__file__).with_name(f"format_{step}.py").read_text("utf-8")
    imports = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert imports
    assert not [
        text
        for text in map(ast.unparse, imports)
        if re.search(r"stellarlsu(?!\.model_file\.migrations\.format_2_)|from \.", text)
    ]
