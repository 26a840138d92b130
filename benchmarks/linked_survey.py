"""A survey of any size, made of hard links to the files in $STELLARLSU_DATA/lamost_files.

Every program reads the files from the page cache, so disk speed is not measured.
"""

import csv
import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from stars import LABELS, get_data_directory
from timing import run_command

FILES_PER_DIRECTORY = 5000


class LinkedSurvey:
    def __init__(self, base_directory, model):
        data_directory = get_data_directory()
        self.base_directory, self.model = base_directory, model
        # Hard links cannot cross file systems.
        self.source_directory = shutil.copytree(
            data_directory / "lamost_files", base_directory / "sources"
        )
        with (data_directory / "lamost_files.csv").open() as file:
            self._stars = list(csv.DictReader(file))

    def link_files(self, file_count):
        """Return a directory tree of ``file_count`` files, and the path of their label table."""
        directory = self.base_directory / str(file_count)
        label_path = directory.with_suffix(".csv")
        if not directory.exists():
            with label_path.open("w") as table:
                print("filename", *LABELS, sep=",", file=table)
                for index in range(file_count):
                    star = self._stars[index % len(self._stars)]
                    subdirectory = directory / f"{index // FILES_PER_DIRECTORY:03d}"
                    subdirectory.mkdir(parents=True, exist_ok=True)
                    path = subdirectory / f"{index:07d}-{star['filename']}"
                    path.hardlink_to(self.source_directory / star["filename"])
                    print(path.name, *(star[label] for label in LABELS), sep=",", file=table)
        return directory, label_path

    def run_predict(self, file_count, *arguments, output_name="stars.fits", **keywords):
        """Run ``stellarlsu predict`` on ``file_count`` files, and return its `ProcessUsage`."""
        directory, output = self.link_files(file_count)[0], self.base_directory / output_name
        command = "predict", directory, "--model", self.model, "-o", output, "--overwrite"
        return run_command(*command, *arguments, **keywords)


@contextmanager
def open_linked_survey(model):
    with TemporaryDirectory() as directory:
        survey = LinkedSurvey(Path(directory), model)
        survey.run_predict(2)  # Fills the cache of compiled kernels.
        yield survey
