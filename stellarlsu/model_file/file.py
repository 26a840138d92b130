"""Reading and writing a model file: a model's tree, with a format version and a checksum."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stellarlsu._version import __version__
from stellarlsu.errors import ModelFileError, PluginError
from stellarlsu.io.output import OutputFile
from stellarlsu.model_file.migrations import FORMAT_VERSION, complete_migration, migrate_tree
from stellarlsu.model_file.plain_data import decode_value, encode_value
from stellarlsu.model_file.serialization import decode_record, encode_record
from stellarlsu.model_file.storage import ASDF_MAGIC, MAX_BYTES, load_tree, save_tree
from stellarlsu.pipeline.fitted import FittedPipeline

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"
_ROOT_KEY = "stellarlsu"
# A model's name is this many hexadecimal digits of its checksum.
_NAME_DIGITS = slice(16)


class SavedModel(NamedTuple):
    """The content of a model file: the arguments of `Model`, its fitted pipeline, and its name."""

    recipe: dict[str, Any]
    pipeline: FittedPipeline
    name: str


def normalize_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Copy the arguments of `Model` as a file holds them: each plugin by name and parameters."""
    return decode_value(encode_value(recipe, as_recipe=True))


def compute_model_name(recipe: dict[str, Any], pipeline: FittedPipeline) -> str:
    """Return the start of the checksum that a newly trained model's file would have."""
    return compute_checksum(_build_tree(recipe, pipeline))[_NAME_DIGITS]


def write_model(model: SavedModel, path: str | os.PathLike[str], overwrite: bool) -> None:
    """Save a model in the current format."""
    tree = _build_tree(model.recipe, model.pipeline)
    if not (sha256 := compute_checksum(tree)).startswith(model.name):
        # It was read from an older file, and catalogs refer to it by that file's checksum.
        tree["name"] = model.name
        sha256 = compute_checksum(tree)
    header = {"format_version": FORMAT_VERSION, "written_by": __version__, "sha256": sha256}
    output = OutputFile(path, overwrite=overwrite, inputs=(), spectra=None, options=None)
    with output.write_atomically() as temporary_path:
        save_tree({_ROOT_KEY: header | {"model": tree}}, temporary_path)


def read_model(source: str | os.PathLike[str]) -> SavedModel:
    """Load a model file of any released format, or a bundled model."""
    path = locate_model(source)
    try:
        content = _load_content(path)
        if compute_checksum(content["model"]) != content["sha256"]:
            raise ValueError("its checksum is wrong")
        name = content["model"].get("name", content["sha256"][_NAME_DIGITS])
        tree = migrate_tree(content["model"], content["format_version"])
        pipeline = decode_record(tree["trained"], FittedPipeline, "trained")
        complete_migration(pipeline, content["format_version"])
        return SavedModel(decode_value(tree["recipe"]), pipeline, name)
    except ModelFileError, PluginError:
        raise
    except Exception as error:
        # Damage can surface from asdf, YAML or NumPy, as nearly any exception.
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        raise ModelFileError(
            f"The model file {path} is damaged ({cause}). Copy it again, or retrain the model."
        ) from error


def locate_model(source: str | os.PathLike[str]) -> Path:
    """Return the path of a model file, given that path or the name of a bundled model."""
    path, bundled = Path(source).expanduser(), _list_bundled_models()
    if path.is_file():
        return path
    if str(source).lower() in bundled:
        return bundled[str(source).lower()]
    raise ModelFileError(
        f"There is no model file {source}. Give a file's name, or that of a bundled model: "
        f"{', '.join(bundled)}."
    )


def is_model(source: str) -> bool:
    """Return whether a name refers to a model, and not to spectra, without loading it."""
    path = Path(source).expanduser()
    if not path.is_file():
        return path.suffix == ".asdf" or source.lower() in _list_bundled_models()
    with path.open("rb") as stream:
        return stream.read(len(ASDF_MAGIC)) == ASDF_MAGIC


def compute_checksum(tree: Any) -> str:
    """Return the SHA-256 of every name, number and array of a tree."""
    digest = hashlib.sha256()

    def hash_node(node: Any) -> None:
        if isinstance(node, dict | list):
            digest.update(f"{type(node).__name__}{len(node)}".encode())
            for item in node if isinstance(node, list) else map(list, sorted(node.items())):
                hash_node(item)
        elif isinstance(node, np.ndarray):
            array = np.ascontiguousarray(node, node.dtype.newbyteorder("<"))
            digest.update(f"{array.dtype.str}{array.shape}".encode() + array.tobytes())
        else:
            digest.update(repr(node).encode())

    hash_node(tree)
    return digest.hexdigest()


def _build_tree(recipe: dict[str, Any], pipeline: FittedPipeline) -> dict[str, Any]:
    return {"recipe": encode_value(recipe), "trained": encode_record(pipeline, FittedPipeline)}


def _list_bundled_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED_DIRECTORY.glob("*.asdf"))}


def _load_content(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ModelFileError(f"{path} exceeds a model file's limit of {MAX_BYTES >> 30} GiB.")
        raw = path.read_bytes()
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror}. Check the name.") from error
    if not raw.startswith(ASDF_MAGIC):
        raise ModelFileError(f"{path} is not an ASDF model file. Make one with stellarlsu train.")
    content = load_tree(raw, _ROOT_KEY)
    if content is None:
        raise ModelFileError(f"{path} holds no stellarlsu model. Make one with stellarlsu train.")
    if content["format_version"] > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {content['format_version']}, from stellarlsu "
            f"{content.get('written_by')}, which is newer than this one. Upgrade stellarlsu."
        )
    return content
