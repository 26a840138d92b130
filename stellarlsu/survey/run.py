"""One run, from files to a catalogue."""

import errno
import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Unpack

from astropy.table import QTable

from stellarlsu.core.progress import open_progress_bar
from stellarlsu.errors import InputError, StellarLSUError
from stellarlsu.io.chunks import Chunk
from stellarlsu.io.file_groups import MissingFilesError
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadKeywords, ReadOptions
from stellarlsu.io.output import OutputFile
from stellarlsu.model import ASSUMED_VACUUM, Model, Predictor, ResultRows, locate_model
from stellarlsu.survey.catalog import CatalogWriter
from stellarlsu.survey.chunk_store import ChunkStore
from stellarlsu.survey.identity import compute_run_identity
from stellarlsu.survey.journal import ChunkRecord, Journal
from stellarlsu.survey.summary import Summary
from stellarlsu.workers import Workers, open_workers

PathLike = str | os.PathLike[str]

ROWS_PER_TABLE = 10_000


def predict_survey(
    spectra: PathLike | Iterable[PathLike],
    model: Model | PathLike,
    output: PathLike,
    *,
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
    overwrite: bool = False,
    **keywords: Unpack[ReadKeywords],
) -> Summary:
    """Estimate the labels of any number of files, and write them to a catalogue.

    The rows are those of `Model.predict`, but are never all in memory. Until the catalogue is
    complete they are stored in ``<output>.part``, from which the same call resumes an interrupted
    run.

    Parameters
    ----------
    spectra : path-like, or an iterable of them
        Files, directories, glob patterns or list files.
    model : Model or path-like
        A trained model, its file, or the name of a bundled one.
    output : path-like
        Its extension selects the format: .fits, .ecsv, .csv or .vot, each with or without .gz,
        or .parquet.
    n_jobs, client, progress
        As in `Model.predict`.
    overwrite : bool, optional
        Whether to replace an existing catalogue.
    **keywords
        Any other keyword of `Model.predict`, such as ``medium``, ``keep`` or ``combine``.
        Give ``radial_velocity`` as one value for all, or as a table to join by ID or file name.

    Returns
    -------
    `~stellarlsu.survey.Summary`
        The counts of rows, flags, and unreadable and skipped files.

    Raises
    ------
    InputError
        If ``output`` is one of the inputs; if an unfinished run had another model, other options
        or other files; or if no file can be read, or none reaches the model's range.
    OutputExistsError
        If the catalogue exists, or another run is writing it.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import numpy as np
    >>> from stellarlsu.simulate import simulate_spectra
    >>> spectra, labels = simulate_spectra(200)
    >>> model = Model.paper().fit(spectra, labels, names=["teff"])
    >>> with tempfile.TemporaryDirectory() as name:
    ...     directory = pathlib.Path(name)
    ...     np.savetxt(directory / "star.txt", np.c_[spectra.wavelength.value, spectra.data[0]])
    ...     summary = predict_survey(directory, model, directory / "stars.fits")
    >>> summary.rows, summary.unreadable
    (1, 0)
    """
    if isinstance(spectra, Iterator):
        spectra = list(spectra)
    options = ReadOptions.from_keywords(**keywords)
    output_file = OutputFile(
        output,
        overwrite=overwrite,
        inputs=[] if isinstance(model, Model) else [locate_model(model)],
        spectra=spectra,
        options=options,
    )
    writer, summary = CatalogWriter(output_file), Summary(output_file.path)
    journal = Journal(output_file.path.resolve())
    if options.per_spectrum_lengths:
        raise InputError(
            "A survey run cannot match values such as velocities to files by row. Give one "
            "value for all, or a table with a column of IDs or file names."
        )
    predictor = Predictor(model if isinstance(model, Model) else Model.read(model), options)
    loader = SpectrumLoader(options)
    with (
        _translate_failures(journal),
        journal.acquire_lock(),
        TemporaryFile(dir=journal.path.parent) as spool,
        open_workers(n_jobs, client) as workers,
    ):
        output_file.check_writable()
        run_files = [journal.output_path, journal.path, Path(f"{journal.path}-journal")]
        files = loader.find_files(spectra, exclude=run_files, on_skip=summary.add_skipped_file)
        chunks, files_digest = _spool_chunks(files, loader, workers, spool, progress)
        with journal.open(compute_run_identity(predictor, keywords, files_digest), chunks.digests):
            summary.resumed = chunks.count_files_except(journal.list_pending_chunks())
            # The second pass retries the chunks with transient read failures.
            for description in "Estimating", "Retrying files":
                _predict_pending_chunks(predictor, chunks, journal, workers, description, progress)
            output_file.remove_stale_temporary_files()
            _publish_catalog(predictor, journal, writer, summary, progress)
    return summary


def _spool_chunks(
    files: Iterable[Path],
    loader: SpectrumLoader,
    workers: Workers,
    spool: IO[bytes],
    progress: bool | None,
) -> tuple[ChunkStore, str]:
    """Return the chunks, and a digest of every file's name, size and modification time."""
    digest = hashlib.sha256()

    def iter_hashed_chunks() -> Iterator[Chunk]:
        with open_progress_bar("Finding files", None, progress) as advance:
            for chunk in loader.iter_file_chunks(files):
                digest.update(chunk.digest)
                advance(chunk.count_files())
                yield chunk

    chunks = ChunkStore(loader.group_by_star(iter_hashed_chunks(), workers), spool)
    return chunks, digest.hexdigest()


def _predict_pending_chunks(
    predictor: Predictor,
    chunks: ChunkStore,
    journal: Journal,
    workers: Workers,
    description: str,
    progress: bool | None,
) -> None:
    """Predict the journal's pending chunks, and store each result."""
    if not (pending_indices := journal.list_pending_chunks()):
        return
    records = workers.map(
        partial(_predict_chunk, predictor),
        map(chunks.read_chunk, pending_indices),
        Chunk.count_files,
    )
    with open_progress_bar(description, sum(chunks.file_counts), progress) as advance:
        advance(chunks.count_files_except(pending_indices))
        for chunk_index, record in zip(pending_indices, records, strict=True):
            journal.store_record(chunk_index, record)
            advance(chunks.file_counts[chunk_index])


def _predict_chunk(predictor: Predictor, chunk: Chunk) -> ChunkRecord:
    return ChunkRecord.from_results(predictor(chunk))


@contextmanager
def _translate_failures(journal: Journal) -> Iterator[None]:
    """Re-raise interrupts and system errors with a message that says how to resume."""

    def format_resume_hint() -> str:
        if not journal.has_results:
            return "No catalogue was written."
        return f"Partial results are in {journal.path}: the same command resumes from there."

    def make_write_error(cause: object) -> StellarLSUError:
        return StellarLSUError(
            f"Cannot write in {journal.path.parent}: {cause}. Free disk space, or check the disk. "
            f"{format_resume_hint()}"
        )

    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(format_resume_hint()) from None
    except MissingFilesError as error:
        raise MissingFilesError(f"{error} {format_resume_hint()}") from None
    except MemoryError as error:
        raise StellarLSUError(
            f"Out of memory. Free memory, or lower n_jobs (--jobs). {format_resume_hint()}"
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise make_write_error(os.strerror(error.errno)) from error
    except sqlite3.OperationalError as error:
        raise make_write_error(error) from error
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"{journal.path} is corrupt ({error}). Delete it to restart the run."
        ) from error


def _publish_catalog(
    predictor: Predictor,
    journal: Journal,
    writer: CatalogWriter,
    summary: Summary,
    progress: bool | None,
) -> None:
    """Write the catalogue from a complete journal, and fill in ``summary``."""
    try:
        layout = predictor.build_layout(journal.iter_results())
    except InputError:
        journal.delete()
        raise

    def iter_tables(description: str, total: int | None) -> Iterator[QTable]:
        with open_progress_bar(description, total, progress) as advance:
            for block in _group_into_blocks(journal.iter_results()):
                yield (table := layout.build_table(block))
                advance(len(table))

    for table in iter_tables("Counting rows", None):
        summary.add_table(table)
        writer.measure_table(table)
    counts = {ASSUMED_VACUUM: summary.assumed_vacuum} if summary.assumed_vacuum else {}
    writer.write(iter_tables("Writing the catalogue", summary.rows), layout.meta | counts)
    summary.to_retry = journal.count_retryable_files()
    if summary.to_retry:
        journal.mark_published()
    else:
        journal.delete()


def _group_into_blocks(results: Iterable[ResultRows]) -> Iterator[list[ResultRows]]:
    """Yield consecutive results in lists of at least `ROWS_PER_TABLE` rows, except the last."""
    block, row_count = [], 0
    for rows in results:
        block.append(rows)
        if (row_count := row_count + rows.row_count) >= ROWS_PER_TABLE:
            yield block
            block, row_count = [], 0
    if block:
        yield block
