"""Checks that a table supplied for the spectra matches them."""

from collections.abc import Iterable, Iterator, Mapping

from stellarlsu.core.failures import ReadFailure
from stellarlsu.core.metadata import RowMetadata
from stellarlsu.errors import LabelError
from stellarlsu.io.chunks import Chunk
from stellarlsu.io.labels import Labels
from stellarlsu.io.star_keys import MatchFunction


def require_table_matches(
    chunks: Iterable[Chunk], tables: Mapping[str, Labels], match_rows: MatchFunction
) -> Iterator[Chunk]:
    """Yield the chunks, and then raise `LabelError` if a table matched no spectrum.

    ``tables`` maps keywords to their tables. Spectra are loaded only until every table has
    matched one, which is usually the first.
    """
    unmatched, example = dict(tables), None
    for chunk in chunks:
        for result in chunk.load() if unmatched else ():
            if isinstance(result, ReadFailure):
                continue
            example = example or result.metadata
            unmatched = {
                keyword: table
                for keyword, table in unmatched.items()
                if not (match_rows(table, result.metadata) >= 0).any()
            }
            if not unmatched:
                break
        yield chunk
    if unmatched and example:
        raise _make_mismatch_error(*next(iter(unmatched.items())), example)


def require_row_count(chunks: Iterable[Chunk], keyword: str, row_count: int) -> Iterator[Chunk]:
    """Yield the chunks, and then raise `LabelError` unless they hold ``row_count`` spectra."""
    spectrum_count = 0
    for chunk in chunks:
        spectrum_count += len(chunk.input_indices or ())
        yield chunk
    if spectrum_count != row_count:
        raise LabelError(
            f"The table of {keyword} matches no spectrum: it has {row_count} rows for "
            f"{spectrum_count} spectra. Spectra without IDs are matched by row, so give one row "
            "for each."
        )


def _make_mismatch_error(keyword: str, table: Labels, example: RowMetadata) -> LabelError:
    key, values = next(iter(table.keys.items()))
    example_id = (example.ids or [None])[0]
    id_description = "have no IDs" if example_id is None else f"have IDs such as {example_id}"
    return LabelError(
        f"The table for {keyword} matches no spectrum. It has {key} values such as "
        f"{next(filter(None, values))}, and the spectra {id_description}. Check that the table "
        "lists these spectra."
    )
