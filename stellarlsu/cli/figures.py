"""The figure file that a command writes."""

from typing import Any

lazy from matplotlib.backend_bases import FigureCanvasBase
lazy from matplotlib.figure import Figure

from stellarlsu.errors import InputError
lazy from stellarlsu.io.output import OutputFile


class FigureOutput:
    """An empty ``figure`` with a validated output path.

    ``keywords`` are those of `OutputFile`. The path's extension selects the image format.
    """

    def __init__(self, path: str, **keywords: Any) -> None:
        self._file = OutputFile(path, **keywords)
        self._format = self._file.path.suffix[1:].lower()
        if self._format not in FigureCanvasBase.get_supported_filetypes():
            raise InputError(
                f"{path} has no supported figure extension. End it in .png, .pdf or .svg."
            )
        self.figure = Figure(layout="constrained")

    def write(self) -> None:
        """Save the figure atomically."""
        with self._file.write_atomically() as temporary_path:
            self.figure.savefig(temporary_path, format=self._format, dpi=150)
