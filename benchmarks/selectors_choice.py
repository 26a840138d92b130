"""Compare the selectors at their defaults, by repeated splits of the training stars."""

import argparse
from pathlib import Path

import numpy as np
from astropy.table import vstack
from selectors_data import load_star_features

import stellarlsu as lsu
from stellarlsu.plugins import available


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["lamost", "miles"])
    parser.add_argument("features", choices=["wavelets", "pixels"])
    parser.add_argument("--only", nargs="+", help="plugin names")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a file for the whole table")
    options = parser.parse_args(arguments)
    train = load_star_features(options.data, options.features == "wavelets")[0]
    names = options.only or [entry.name for entry in available("selectors")]
    print(f"{options.data} {options.features}, {train.X.shape[0]} x {train.X.shape[1]}")
    print(f"{'':22} log Teff   log g  [Fe/H]    Deng Zucknick time (s)")
    tables = []
    for name in names:
        table = vstack(
            [
                lsu.compare_selectors(
                    {name: name},
                    train.X,
                    y,
                    options.count,
                    splits=options.splits,
                    groups=train.groups,
                )
                for y in train.labels.values()
            ]
        )
        table["label"] = list(train.labels)
        tables.append(table)
        means = [np.mean(np.asarray(table[key])) for key in ("deng", "zucknick", "time")]
        print(
            "{:22}{:9.4f}{:8.3f}{:8.3f}{:8.2f}{:9.2f}{:9.2f}".format(name, *table["mae"], *means),
            flush=True,
        )
    print("{:22}{:9.4f}{:8.3f}{:8.3f}".format("all features", *table["mae_all"]))
    if options.output:
        vstack(tables).write(options.output, overwrite=True)


if __name__ == "__main__":
    main()
