"""Time survey runs on many LAMOST files, with their peak memory.

Each command is a new process, start-up included. Memory is the resident size summed over all of a
command's processes. speed.py measures throughput against a read loop, and training memory.

    scale        10,000 and 100,000 files
    determinism  one process, all cores and a local Dask cluster give the same catalogue
    combine      1,000 and 10,000 files, with each star's visits grouped by position
    formats      writing 100,000 rows in each catalogue format
"""

import filecmp
import time

import numpy as np
from linked_survey import open_linked_survey
from report import Row, build_parser, run_parts
from timing import build_memory_row, build_time_row, format_duration
lazy from distributed import LocalCluster

from stellarlsu import Model
from stellarlsu.io.output import OutputFile
from stellarlsu.numerics.threads import count_available_cores
from stellarlsu.survey.catalog import CatalogWriter

BLOCK_COUNT = 10


def measure_scale(survey, file_count):
    for title, count in ("a small survey", file_count), ("a large survey", 10 * file_count):
        usage = survey.run_predict(count, sample_memory=True)
        yield build_memory_row(f"``predict``, {title}", usage, count, max_gb=1)


def measure_determinism(survey, file_count):
    def compare_catalog(title, *arguments):
        usage = survey.run_predict(file_count, *arguments, output_name=f"{title}.fits")
        paths = (survey.base_directory / f"{name}.fits" for name in ("one process", title))
        targets = {"identical bytes": filecmp.cmp(*paths, shallow=False)}
        return build_time_row(title, usage.seconds, file_count)._replace(targets=targets)

    yield compare_catalog("one process", "--jobs", 1)
    yield compare_catalog("all cores")
    with LocalCluster(
        n_workers=count_available_cores(),
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        yield compare_catalog("Dask", "--scheduler", cluster.scheduler_address)


def measure_combine(survey, file_count):
    for count in max(file_count // 10, 1), file_count:
        usage = survey.run_predict(count, "--combine", "position", sample_memory=True)
        yield build_memory_row("``predict --combine position``", usage, count)


def measure_formats(survey, file_count):
    table = Model.read(survey.model).predict(survey.link_files(min(file_count, 200))[0])
    block = table[np.arange(file_count) % len(table)]
    for extension in "fits", "ecsv", "csv", "vot", "parquet":
        path = survey.base_directory / f"rows.{extension}"
        output = OutputFile(path, overwrite=True, inputs=[], spectra=None, options=None)
        writer, start = CatalogWriter(output), time.process_time()
        for _ in range(BLOCK_COUNT):
            writer.measure_table(block)
        writer.write((block.copy() for _ in range(BLOCK_COUNT)), table.meta)
        cells = {"CPU time": format_duration(time.process_time() - start)}
        yield Row(f"{BLOCK_COUNT * len(block):,} rows as {extension}", cells)


PARTS = {
    "scale": measure_scale,
    "determinism": measure_determinism,
    "combine": measure_combine,
    "formats": measure_formats,
}


def main(arguments=None):
    parser = build_parser(__doc__, PARTS)
    parser.add_argument("--model", default="lamost")
    parser.add_argument("--files", type=int, help="scales every part; by default 10,000")
    options = parser.parse_args(arguments)
    file_count = options.files or (2 if options.quick else 10_000)
    print(f"{count_available_cores()} cores, model {options.model}")
    with open_linked_survey(options.model) as survey:
        parts = {name: PARTS[name](survey, file_count) for name in options.parts or PARTS}
        run_parts("survey", parts, options)


if __name__ == "__main__":
    main()
