"""The distribution of a trained model's features in wavelength and frequency."""

from typing import Any, Unpack

import numpy as np
from astropy.table import QTable

from stellarlsu.errors import InputError
from stellarlsu.io.options import ReadKeywords, ReadOptions
from stellarlsu.io.star_selection import select_star
from stellarlsu.model import Model
from stellarlsu.plugins.settings import check_integer


def rebuild_features(
    model: Model,
    label: str = "teff",
    spectrum: Any = None,
    *,
    n_features: int | None = None,
    star: int | str | None = None,
    **keywords: Unpack[ReadKeywords],
) -> QTable:
    """Rebuild a spectrum from a label's features alone, with all others set to zero.

    Parameters
    ----------
    model : `~stellarlsu.Model`
        Trained on wavelet packets or pixels.
    label : str, optional
        The label whose features are used.
    spectrum : spectra or path-like, optional
        By default the mean of the training spectra.
    n_features : int, optional
        Use only this many of the most important features. A model without a selector may have
        enough features to reconstruct nearly the whole spectrum.
    star, **keywords
        As in `Model.explain <stellarlsu.Model.explain>`.

    Returns
    -------
    `~astropy.table.QTable`
        For each pixel: its rest-frame ``wavelength``, the preprocessed ``flux``, and the
        ``rebuilt`` flux.

    Examples
    --------
    >>> from stellarlsu.simulate import simulate_spectra
    >>> model = Model.paper().fit(*simulate_spectra(200), names=["teff"])
    >>> table = rebuild_features(model, "teff")
    >>> table.colnames, table.meta["n_features"]
    (['wavelength', 'flux', 'rebuilt'], 23)
    """
    count = None if n_features is None else check_integer("n_features", n_features)
    feature_indices = np.asarray(model.features(label)["feature"][:count])
    star_batch = None
    if spectrum is not None:
        star_batch = select_star(ReadOptions.from_keywords(**keywords), spectrum, star)
    exclude = keywords.get("exclude")
    table = model.rebuild(star_batch, label, exclude=exclude)
    table["rebuilt"] = model.rebuild(star_batch, label, features=feature_indices, exclude=exclude)[
        "flux"
    ]
    table.meta = {"label": label, "n_features": len(feature_indices)}
    return table


def subband_usage(model: Model, label: str = "teff") -> QTable:
    """Count the coefficients of each sub-band that a label's estimate uses.

    Parameters
    ----------
    model : `~stellarlsu.Model`
        Trained on wavelet packets.
    label : str, optional
        The label whose features are used.

    Returns
    -------
    `~astropy.table.QTable`
        For each ``subband``: its ``n_coefficients``, ``n_used`` and their ratio ``share_used``;
        and ``share_of_importance``, its fraction of the features' summed squared importance.

    Examples
    --------
    >>> from stellarlsu.simulate import simulate_spectra
    >>> model = Model.paper().fit(*simulate_spectra(200), names=["teff"])
    >>> table = subband_usage(model, "teff")
    >>> len(table), int(table["n_used"].sum())
    (32, 23)
    """
    features = model.features(label)
    if "subband" not in features.colnames:
        raise InputError(f"The features of {label} have no sub-bands. Train with WaveletPacket.")
    subband_sizes = np.array(features.meta["subband_sizes"])
    used_counts = np.bincount(features["subband"], minlength=len(subband_sizes))
    weights = np.asarray(features["importance"]) ** 2
    squared_importance = np.bincount(features["subband"], weights, len(subband_sizes))
    table = QTable(
        {
            "subband": np.arange(len(subband_sizes)),
            "n_coefficients": subband_sizes,
            "n_used": used_counts,
        }
    )
    table["share_used"] = used_counts / subband_sizes
    table["share_of_importance"] = squared_importance / squared_importance.sum()
    for name in ("share_used", "share_of_importance"):
        table[name].info.format = ".3f"
    table.meta["label"] = label
    return table
