"""The throughput of a survey run, and the memory of training on many files."""

from astropy.io import fits
from isal import igzip
from linked_survey import open_linked_survey
from timing import Comparison, build_memory_row, measure_seconds, run_command

from stellarlsu.numerics.threads import count_available_cores


def read_with_astropy(paths):
    for path in paths:
        with fits.open(path) as hdus:
            data = hdus[1].data
            _ = data["FLUX"], data["IVAR"], data["WAVELENGTH"], hdus[0].header["Z"]


def decompress_files(paths):
    for path in paths:
        igzip.decompress(path.read_bytes())


def measure_throughput(options):
    file_count = options.files or (4 if options.quick else 10_000)
    with open_linked_survey("lamost") as survey:
        paths = sorted(survey.link_files(file_count)[0].rglob("*.gz"))
        seconds = survey.run_predict(file_count).seconds
        read_seconds = measure_seconds(read_with_astropy, paths)
        gunzip_seconds = measure_seconds(decompress_files, paths) / count_available_cores()
    title = "``predict``, a survey of LAMOST files"
    yield Comparison(title, seconds, "astropy read loop", read_seconds, 5).to_row(file_count)
    title = f"{title}, against its lower bound"
    yield Comparison(title, seconds, "gunzip on all cores", gunzip_seconds, None).to_row(file_count)


def measure_training_memory(options):
    file_count = 20 * (options.files or (2 if options.quick else 10_000))
    with open_linked_survey("lamost") as survey:
        directory, label_path = survey.link_files(file_count)
        for preset in options.presets:
            output = survey.base_directory / f"{preset}.asdf"
            command = "train", directory, "--labels", label_path, "--preset", preset, "-o", output
            usage = run_command(*command, sample_memory=True)
            yield build_memory_row(f"``train``, {preset} recipe", usage, file_count, max_gb=3)
