"""Errors for a file whose spectrum cannot be located without ``hdu`` or ``columns``."""

from collections.abc import Sequence

from stellarlsu.core.fits import HDU
from stellarlsu.errors import ReadError
from stellarlsu.plugins.source import Source
from stellarlsu.readers._columns import MAX_DISPLAY_NAME_LENGTH, Column

_MAX_LISTED_ITEMS, _MAX_LISTED_COLUMNS_PER_HDU = 30, 8


def make_selection_error(
    source: Source,
    reason: str,
    columns: Sequence[Column] = (),
    *,
    suggested_flux: Column | None = None,
    suggested_hdu: HDU | None = None,
) -> ReadError:
    """Return an error with ``reason``, the file's contents and the option to select them."""
    sentences, hdus = [reason], list(source.fits)
    if columns and columns[0].kind != "extension":
        labels = [f"{column.index} {column.display_name}".strip() for column in columns]
        sentences.append(f"Its {columns[0].kind}s are {_format_list(labels)}.")
    if hdus:
        descriptions = [_describe_hdu(hdu, include_columns=not columns) for hdu in hdus]
        sentences.append(f"Its extensions are {_format_list(descriptions)}.")
    if suggested_hdu is not None:
        index = suggested_hdu.index
        sentences.append(f"Select one, as in hdu={index} (--hdu {index}).")
    elif suggested_flux is not None:
        key = suggested_flux.display_name or suggested_flux.index
        literal = f'"{key}"' if suggested_flux.name else key
        sentences.append(
            f'Select one, as in columns={{"flux": {literal}}} (--spectrum-column flux={key}).'
        )
    else:
        sentences.append(
            'To select by name or index, pass columns={"wavelength": 0, "flux": 1} '
            "(--spectrum-column wavelength=0 ...)" + (" or hdu= (--hdu)." if hdus else ".")
        )
    return ReadError(" ".join(sentences))


def _format_list(items: list[str], max_count: int = _MAX_LISTED_ITEMS) -> str:
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def _describe_hdu(hdu: HDU, *, include_columns: bool) -> str:
    content = "image of " + " × ".join(map(str, hdu.shape)) if hdu.is_image else "empty"
    if hdu.columns:
        names = [name[:MAX_DISPLAY_NAME_LENGTH] for name in hdu.columns]
        content = "table"
        if include_columns:
            content += f" of {_format_list(names, _MAX_LISTED_COLUMNS_PER_HDU)}"
    fields = str(hdu.index), hdu.name[:MAX_DISPLAY_NAME_LENGTH], f"({content})"
    return " ".join(filter(None, fields))
