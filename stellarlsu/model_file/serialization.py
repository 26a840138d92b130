"""Records to and from trees of plain data, by their type annotations.

A record is a dataclass or a named tuple. Its entries in the file are its fields, by name, so a
renamed, added or removed field changes the format and needs a step in `migrations`.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from types import NoneType
from typing import Any, Union, get_args, get_origin, get_type_hints

from stellarlsu.model_file.plain_data import decode_value, encode_value


def get_record_fields(annotation: Any) -> dict[str, Any] | None:
    """Return the annotation of each field of a record type, or None for any other type."""
    cls = get_origin(annotation) or annotation
    if is_dataclass(cls):
        names = [field.name for field in fields(cls) if field.init]
    elif isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields"):
        names = list(cls._fields)
    else:
        return None
    hints = get_type_hints(cls)
    type_arguments = dict(
        zip(getattr(cls, "__type_params__", ()), get_args(annotation), strict=True)
    )
    return {name: type_arguments.get(hints[name], hints[name]) for name in names}


def get_optional_type(annotation: Any) -> Any:
    """Return X for the annotation ``X | None``, and None for any other."""
    members = get_args(annotation) if get_origin(annotation) is Union else ()
    others = [member for member in members if member is not NoneType]
    return others[0] if len(others) == 1 else None


def get_item_type(annotation: Any) -> Any:
    """Return X for the annotation ``list[X]``, and None for any other."""
    return get_args(annotation)[0] if get_origin(annotation) is list else None


def encode_record(value: Any, annotation: Any) -> Any:
    """Turn a value of the annotated type into a tree."""
    if optional_type := get_optional_type(annotation):
        return None if value is None else encode_record(value, optional_type)
    if item_type := get_item_type(annotation):
        return [encode_record(item, item_type) for item in value]
    if (field_types := get_record_fields(annotation)) is None:
        return encode_value(value)
    return {name: encode_record(getattr(value, name), kind) for name, kind in field_types.items()}


def decode_record(tree: Any, annotation: Any, path: str = "") -> Any:
    """Invert `encode_record`. A missing entry is an error: no default of the code stands in."""
    if optional_type := get_optional_type(annotation):
        return None if tree is None else decode_record(tree, optional_type, path)
    if item_type := get_item_type(annotation):
        return [decode_record(item, item_type, f"{path}/{i}") for i, item in enumerate(tree)]
    if (field_types := get_record_fields(annotation)) is None:
        return decode_value(tree)
    names = tree.keys() if isinstance(tree, Mapping) else set()
    if missing := field_types.keys() - names:
        raise ValueError(f"the entry {path}/{min(missing)} is missing")
    if unknown := names - field_types.keys():
        raise ValueError(f"the entry {path}/{min(unknown)} is unknown")
    values = {
        name: decode_record(tree[name], kind, f"{path}/{name}")
        for name, kind in field_types.items()
    }
    return (get_origin(annotation) or annotation)(**values)
