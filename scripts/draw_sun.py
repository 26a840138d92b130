"""Redraw the README's figure: the fit of ``general`` to a HARPS spectrum of the Sun.

STELLARLSU_DATA=DIRECTORY python scripts/draw_sun.py [--output FIGURE]
"""

import argparse
import os
from pathlib import Path

import astropy.units as u

import stellarlsu as lsu

FIGURE_PATH = Path(__file__).parents[1] / "docs" / "figures" / "sun-fit.png"


def main(arguments=None):
    """Fit the solar spectrum, and save the figure."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output", default=FIGURE_PATH, metavar="FIGURE")
    options = parser.parse_args(arguments)
    sun = lsu.read(Path(os.environ["STELLARLSU_DATA"], "telescopes", "species_sun01_harps.fits"))
    sun.meta["id"] = "of the Sun (HARPS)"
    figure = lsu.plots.fit(lsu.Model.read("general"), sun, wavelength_range=(4780, 5350) * u.AA)
    figure.savefig(options.output, dpi=100)


if __name__ == "__main__":
    main()
