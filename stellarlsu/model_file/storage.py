"""A tree of plain data and arrays in an ASDF file, and nothing outside that file."""

import io
import json
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
lazy import asdf
lazy from asdf.extension import ExtensionProxy
lazy from asdf.resource import ResourceMappingProxy
lazy from asdf.tagged import get_tag
lazy from asdf.tags.core.ndarray import asdf_datatype_to_numpy_dtype

MAX_BYTES = 2**30
ASDF_MAGIC = b"#ASDF"
SCHEMA_PATH = Path(__file__).with_name("schema.yaml")
SCHEMA_URI = "asdf://stellarlsu/schemas/model-3.0.0"
_ASDF_STANDARD = "1.6.0"
_CORE_TAG = "tag:stsci.edu:asdf/core/"
_ARRAY_TAG = f"{_CORE_TAG}ndarray-"
_BLOCK_MAGIC = b"\xd3BLK"
# After the magic: the header's size, flags and compression, then the allocated, used and full size.
_BLOCK_HEADER = struct.Struct(">HI4sQQQ")


def save_tree(tree: dict[str, Any], path: Path) -> None:
    """Check a tree against the schema, and write it the same way however asdf is configured."""
    with _configure_core_asdf() as config:
        config.add_resource_mapping({SCHEMA_URI: _load_inlined_schema()})
        config.array_inline_threshold = None
        file = asdf.AsdfFile(tree, version=_ASDF_STANDARD, custom_schema=SCHEMA_URI)
        file.write_to(path, all_array_storage="internal", all_array_compression=None)


@cache
def _load_inlined_schema() -> bytes:
    """Replace each local reference by its definition: asdf parses the file again for each."""
    schema = asdf.util.load_yaml(SCHEMA_PATH)
    definitions = schema.pop("definitions")

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inline, node))
        if not isinstance(node, dict):
            return node
        if node.get("$ref", "").startswith("#/"):
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items()}

    return json.dumps(inline(schema)).encode()


def load_tree(raw: bytes, key: str) -> Any:
    """Return one entry of a file's tree, or None. Anything but plain data is refused."""
    tagged_tree = asdf.util.load_yaml(io.BytesIO(raw), tagged=True)
    if key not in tagged_tree:
        return None
    if max(_count_array_bytes(tagged_tree, set()), _count_block_bytes(raw)) > MAX_BYTES:
        raise ValueError(f"its arrays would take over {MAX_BYTES >> 30} GiB")
    with _configure_core_asdf() as config:
        # The checksum covers every value, and validation would load all the standard's schemas.
        config.validate_on_read = False
        with asdf.open(io.BytesIO(raw), lazy_tree=False, ignore_missing_extensions=True) as file:
            return _copy_to_memory(file[key])


@contextmanager
def _configure_core_asdf() -> Iterator[Any]:
    """Configure asdf, in this thread only, without other packages' extensions.

    Importing those takes longer than a whole prediction, and a model file uses none. asdf's public
    ways to remove one import them all first, so its lists are set directly. Should it rename
    them, reading would be slower but still right.
    """
    with asdf.config_context() as config:
        config._resource_mappings = _load_entry_points("asdf.resource_mappings")
        config._resource_manager = None
        config._extensions = _load_entry_points("asdf.extensions")
        yield config


@cache
def _load_entry_points(group: str) -> list[Any]:
    """Load what asdf and its standard register under a group of entry points."""
    proxy = ExtensionProxy if group == "asdf.extensions" else ResourceMappingProxy
    return [
        proxy(item, package_name=package.name, package_version=package.version)
        for package in map(distribution, ("asdf_standard", "asdf"))
        for entry_point in package.entry_points.select(group=group)
        for item in entry_point.load()()
    ]


def _count_array_bytes(node: Any, visited: set[int]) -> int:
    """Add up the arrays of a tagged tree, refusing aliases, references and foreign objects."""
    tag = get_tag(node) or _CORE_TAG
    if not tag.startswith(_CORE_TAG):
        raise ValueError(f"it holds a foreign object, {tag}")
    if not isinstance(node, dict | list):
        return 0
    if id(node) in visited:
        raise ValueError("it refers to itself")
    visited.add(id(node))
    if isinstance(node, list):
        return sum(_count_array_bytes(item, visited) for item in node)
    is_array = tag.startswith(_ARRAY_TAG)
    if "$ref" in node or (is_array and isinstance(node.get("source"), str)):
        raise ValueError("it refers to another file")
    child_bytes = sum(_count_array_bytes(item, visited) for item in node.values())
    if not is_array:
        return child_bytes
    itemsize = asdf_datatype_to_numpy_dtype(node["datatype"]).itemsize
    return child_bytes + itemsize * math.prod(map(abs, node["shape"]))


def _count_block_bytes(raw: bytes) -> int:
    """Add up the sizes that the blocks declare, since asdf would decompress any amount."""
    total, offset = 0, raw.find(_BLOCK_MAGIC, raw.find(b"\n..."))
    while offset >= 0:
        header_size, _, _, allocated_size, _, data_size = _BLOCK_HEADER.unpack_from(
            raw, offset + len(_BLOCK_MAGIC)
        )
        total += data_size
        offset = raw.find(
            _BLOCK_MAGIC, offset + len(_BLOCK_MAGIC) + 2 + header_size + allocated_size
        )
    return total


def _copy_to_memory(node: Any) -> Any:
    """Copy a tree, whose arrays are invalid once the file is closed, into native arrays."""
    if isinstance(node, dict):
        return {key: _copy_to_memory(item) for key, item in node.items()}
    if isinstance(node, list):
        return [_copy_to_memory(item) for item in node]
    if hasattr(node, "__array__"):
        return np.array(node, node.dtype.newbyteorder("="), order="C")
    return node
