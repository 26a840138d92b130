"""The real data of the selector benchmarks, from the directory that STELLARLSU_DATA names."""

from typing import NamedTuple

import numpy as np
from stars import LABELS, load_stars, select_stars

from stellarlsu.core.batch import Batch
from stellarlsu.transforms import Normalize, Rebin, RestFrame, WaveletPacket


class FeatureSet(NamedTuple):
    X: np.ndarray
    labels: dict
    groups: np.ndarray | None = None


def load_corn():
    """Return the training and test rows of the corn m5 set, with its four properties."""
    data = load_stars("nir/corn")
    return [
        FeatureSet(data["X"][rows], dict(zip(data["Y_names"], data["Y"][rows].T, strict=True)))
        for rows in (data["train_idx"], data["test_idx"])
    ]


def load_gasoline():
    """Return the training and test rows of the gasoline set, with its octane numbers."""
    data = load_stars("nir/gasoline")
    return [
        FeatureSet(data["X"][rows], {"octane": data["y"][rows]})
        for rows in (data["train_idx"], data["test_idx"])
    ]


def load_star_features(name, wavelets=False):
    """Return training and test stars as normalized pixels or wavelet packets; Teff as log10."""
    if name == "lamost":
        subsets = [load_stars("lamost_train"), load_stars("lamost_test")]
    else:
        data = load_stars(name)
        valid_mask = (data["teff"] >= 4000) & (data["teff"] <= 9750)
        valid_mask &= np.isfinite(data["logg"] + data["feh"])
        subsets = [
            select_stars(data, rows)
            for rows in (valid_mask & ~data["test"], valid_mask & data["test"])
        ]
    batches = [
        Batch.create(
            subset["wavelength"],
            subset["flux"],
            ivar=subset.get("ivar"),
            mask=subset.get("mask"),
            velocity=subset.get("rv", 0.0),
            medium="air" if name == "miles" else "vacuum",
        )
        for subset in subsets
    ]
    for step in (RestFrame(), Rebin(), Normalize(clip=(0, 2))):
        step.fit(batches[:1])
        batches = [step.apply(batch) for batch in batches]
    return [
        FeatureSet(
            np.array(WaveletPacket().apply(batch) if wavelets else batch.filled(), float),
            {key: np.log10(subset[key]) if key == "teff" else subset[key] for key in LABELS},
            subset["star"],
        )
        for batch, subset in zip(batches, subsets, strict=True)
    ]
