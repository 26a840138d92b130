"""The summary of a run."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
lazy from astropy.table import QTable

from stellarlsu.core.flags import Flag
from stellarlsu.io.finding import SKIPPED_FILES_KEY
from stellarlsu.model import ASSUMED_VACUUM
from stellarlsu.survey.escaping import escape_unprintable

_MAX_EXAMPLES = 3


@dataclass
class Summary:
    """The counts of a catalogue's rows. Print it for a report.

    Attributes
    ----------
    output : pathlib.Path
        The catalogue.
    rows : int
        One for each star, and one for each unreadable file.
    flags : dict
        The number of rows that have each `~stellarlsu.Flag`.
    problems : list of str
        The reasons of the first few unreadable files.
    assumed_vacuum : int
        The number of velocities measured on wavelengths of an unknown medium.
    resumed : int
        The number of files whose results came from an interrupted run.
    to_retry : int
        The number of files that failed with an I/O, memory or permission error.
    skipped : int
        The number of files in directories and patterns that are not spectra.
    skipped_examples : list of str
        The first few of those.

    Examples
    --------
    >>> print(Summary(rows=3, flags=Counter({Flag.LOW_SNR: 1})))
    3 rows, 3 with an estimate.
      1 LOW_SNR: The signal-to-noise ratio is low.
    """

    output: Path | None = None
    rows: int = 0
    flags: Counter[Flag] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    assumed_vacuum: int = 0
    resumed: int = 0
    to_retry: int = 0
    skipped: int = 0
    skipped_examples: list[str] = field(default_factory=list)

    @property
    def unreadable(self) -> int:
        """The number of files that could not be read."""
        return self.flags[Flag.UNREADABLE]

    def add_table(self, table: QTable) -> None:
        """Count the rows of a result table.

        :meta private:
        """
        flags = np.asarray(table["flags"])
        self.rows += len(table)
        self.flags += {flag: int(np.count_nonzero(flags & flag.value)) for flag in Flag}  # type: ignore[arg-type]
        self.assumed_vacuum += table.meta.get(ASSUMED_VACUUM, 0)
        for path in table.meta.get(SKIPPED_FILES_KEY, ()):
            self.add_skipped_file(path)
        unreadable_rows = np.flatnonzero(flags & Flag.UNREADABLE.value)
        self.problems += table["reason"][
            unreadable_rows[: _MAX_EXAMPLES - len(self.problems)]
        ].tolist()

    def add_skipped_file(self, path: Path | str) -> None:
        """Count a file that is not a spectrum.

        :meta private:
        """
        self.skipped += 1
        if len(self.skipped_examples) < _MAX_EXAMPLES:
            self.skipped_examples.append(str(path))

    def __str__(self) -> str:
        rows = _format_count(self.rows, "row")
        lines = [f"{rows}, {self.rows - self.flags[Flag.NO_ESTIMATE]:,} with an estimate."]
        lines += [
            f"  {count:,} {flag.name}: {flag.meaning}" for flag, count in sorted(self.flags.items())
        ]
        lines += [f"    {problem}" for problem in self.problems]
        if self.assumed_vacuum:
            lines.append(
                f"For {self.assumed_vacuum:,} of them the medium is unknown, and rv assumes "
                "vacuum. If the wavelengths are in air, rv is 83 km/s too low: specify --medium."
            )
        if self.to_retry:
            lines.append(
                f"{_format_count(self.to_retry, 'file')} may be readable later. The same command "
                "with --overwrite retries, and keeps the other results."
            )
        if self.skipped:
            lines.append(
                f"Skipped {_format_count(self.skipped, 'file')} without a spectrum, such as "
                f"{', '.join(self.skipped_examples)}."
            )
        if self.resumed:
            lines.append(f"Resumed after {self.resumed:,} files.")
        if self.output:
            lines.append(f"Wrote {self.output}")
        return "\n".join(map(escape_unprintable, lines))


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
