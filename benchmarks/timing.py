"""Timers, result rows and input spectra that the speed benchmarks share."""

import math
import os
import subprocess
import sys
import time
import timeit
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from report import Row
from stars import build_stack, get_label_table, load_stars, select_stars
lazy import psutil

# A fast call is repeated for about this long, and a call above the second limit is not repeated.
TIME_BUDGET_SECONDS, MAX_REPEATED_SECONDS = 0.5, 3
MEMORY_SAMPLING_SECONDS = 0.05


class Comparison(NamedTuple):
    """Our time and a baseline's. The target is ``baseline_seconds / seconds >= min_speedup``."""

    title: str
    seconds: float
    baseline_name: str
    baseline_seconds: float
    min_speedup: float | None = 2

    def to_row(self, spectrum_count=None, max_seconds=None):
        row = build_time_row(self.title, self.seconds, spectrum_count, max_seconds)
        speedup = self.baseline_seconds / self.seconds
        row.cells["Baseline"] = self.baseline_name
        row.cells["Baseline time"] = format_duration(self.baseline_seconds)
        row.cells["Speedup"] = _format_three_digits(speedup)
        if self.min_speedup:
            row.targets[f"a speedup of {self.min_speedup:.4g}"] = speedup >= self.min_speedup
        return row


class ProcessUsage(NamedTuple):
    """The wall time of a process, its peak resident memory with its children's, and its stderr."""

    seconds: float
    peak_gb: float
    stderr: str


def build_time_row(title, seconds, spectrum_count=None, max_seconds=None):
    cells = {"Spectra": f"{spectrum_count:,}"} if spectrum_count else {}
    targets = {f"{max_seconds} s": seconds <= max_seconds} if max_seconds else {}
    return Row(title, cells | {"Time": format_duration(seconds)}, targets)


def build_memory_row(title, usage, spectrum_count, max_gb=None):
    row = build_time_row(title, usage.seconds, spectrum_count)
    row.cells["Peak memory"] = f"{usage.peak_gb:.2f} GB"
    if max_gb:
        row.targets[f"under {max_gb} GB"] = usage.peak_gb < max_gb
    return row


def format_duration(seconds):
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.9995 else f"{_format_three_digits(seconds)} s"


def _format_three_digits(value):
    return f"{float(f'{value:.3g}'):,g}"


def measure_seconds(function, *arguments, **keywords):
    """Return the minimum wall time of the calls that fit in `TIME_BUDGET_SECONDS`."""
    call = partial(function, *arguments, **keywords)
    start = time.perf_counter()
    call()
    first_seconds = time.perf_counter() - start
    if first_seconds > MAX_REPEATED_SECONDS:
        return first_seconds
    repeat_count = min(math.ceil(TIME_BUDGET_SECONDS / first_seconds), 100)
    return min([first_seconds, *timeit.repeat(call, number=1, repeat=repeat_count)])


def measure_cpu_seconds(function):
    """Return the minimum CPU time of the calls within `TIME_BUDGET_SECONDS`, and the result."""
    times = []
    while not times or sum(times) < TIME_BUDGET_SECONDS:
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


def run_python(*arguments, sample_memory=False, environment=frozendict()):
    """Run a new Python process, and return its `ProcessUsage`, start-up included."""
    command, peak_bytes, start = [sys.executable, *map(str, arguments)], 0, time.perf_counter()
    # An installed package has bytecode. Without it, start-up takes more than twice as long.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **environment}
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **streams) as process:
        while True:
            try:
                timeout = MEMORY_SAMPLING_SECONDS if sample_memory else None
                stderr = process.communicate(timeout=timeout)[1]
                break
            except subprocess.TimeoutExpired:
                peak_bytes = max(peak_bytes, _measure_resident_bytes(process.pid))
    if process.returncode:
        raise RuntimeError(f"{command} exited with status {process.returncode}:\n{stderr}")
    return ProcessUsage(time.perf_counter() - start, peak_bytes / 1e9, stderr)


def _measure_resident_bytes(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        processes = parent, *parent.children(recursive=True)
        return sum(process.memory_info().rss for process in processes)
    return 0


def run_command(*arguments, **keywords):
    """Run ``stellarlsu`` through `run_python`."""
    return run_python("-m", "stellarlsu", *arguments, **keywords)


def build_lamost_stack(
    star_count, dtype=np.float32, name="lamost_test", add_noise=False, with_velocities=True
):
    """Return a stack of LAMOST stars, repeated up to ``star_count``, and their labels."""
    stars = load_stars(name)
    stars |= {key: stars[key].astype(dtype) for key in ("flux", "ivar")}
    stars["mask"] = stars["mask"] != 0
    stars = select_stars(stars, np.arange(star_count) % len(stars["flux"]) if star_count > 1 else 0)
    if add_noise:  # Makes the repeated rows distinct.
        rng = np.random.default_rng(0)
        for flux, ivar in zip(stars["flux"], stars["ivar"], strict=True):
            flux += 0.3 * rng.standard_normal(len(flux), dtype) / np.sqrt(ivar + 1e-6)
    return build_stack(stars, "lamost", with_velocities), get_label_table(stars)
