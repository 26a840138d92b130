"""Rebuild the bundled models.

    STELLARLSU_DATA=DIRECTORY python scripts/build_bundled_models.py [--resamples N] [NAME ...]

Each model is trained on its data set's training stars alone; the test stars are held out.
"""

import argparse
from pathlib import Path

import numpy as np
from general_library import (
    LABELS,
    MILES_RESOLVING_POWER,
    build_stack,
    load_stars,
    select_stars,
    train_general,
)

from stellarlsu import Model

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "stellarlsu" / "bundled"


def train_on_stars(stars, medium, resolving_power, resamples):
    """Train the default recipe on one data set, with its own labels."""
    table = {key: stars[key] for key in (*LABELS, "star")}
    return Model(resamples=resamples).fit(build_stack(stars, medium, resolving_power), table)


def train_lamost(resamples):
    """Train on LAMOST DR10."""
    return train_on_stars(load_stars("lamost_train"), "vacuum", 1800, resamples)


def train_miles(resamples):
    """Train on MILES, from its hottest star to its coolest."""
    stars = select_stars(data := load_stars("miles"), ~data["test"] & np.isfinite(data["teff"]))
    return train_on_stars(stars, "air", MILES_RESOLVING_POWER, resamples)


def main(arguments=None):
    """Train and save the models."""
    builders = {"general": train_general, "lamost": train_lamost, "miles": train_miles}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "names", nargs="*", choices=list(builders), metavar="NAME", help=", ".join(builders)
    )
    parser.add_argument("--resamples", type=int, default=20, help="for the features' stability")
    parser.add_argument("--output", type=Path, default=BUNDLED_DIRECTORY, metavar="DIRECTORY")
    options = parser.parse_args(arguments)
    for name in options.names or builders:
        path = options.output / f"{name}.asdf"
        builders[name](options.resamples).write(path, overwrite=True)
        print(f"{Model.read(path)}\n{path.stat().st_size / 1e6:.2f} MB\n")


if __name__ == "__main__":
    main()
