"""Adapters for the peer methods that baselines.py defines."""

import contextlib
import io
from importlib import import_module
from unittest.mock import patch

import matplotlib
import numpy as np
from sklearn.decomposition import PCA
from stars import LABELS, get_label_array, load_reference_script
from timing import measure_seconds

PEER_TITLES = {
    "ridge": "Ridge on pixels",
    "pca_svr": "PCA and a tuned SVR",
    "pca_mlp": "PCA and a neural network",
    "cannon": "The Cannon 0.7.3",
}


def import_cannon():
    """Return The Cannon's dataset and model modules, whose import would alter the rcParams."""
    with matplotlib.rc_context():
        return import_module("TheCannon.dataset"), import_module("TheCannon.model")


def prepare_flux(stars):
    """Return rest-frame flux divided by a smoothed continuum, shape (n_stars, n_pixels)."""
    return load_reference_script("baselines")["prepare"](stars)


def standardize_labels(stars):
    """Return standardized (log Teff, log g, [Fe/H]), with their mean and standard deviation."""
    labels = get_label_array(stars)
    labels[:, 0] = np.log10(labels[:, 0])
    mean, deviation = labels.mean(axis=0), labels.std(axis=0)
    return (labels - mean) / deviation, mean, deviation


def run_peer(name, train, test):
    """Train a peer, and return its estimates for ``test``, shape (n_stars, 3)."""
    if name == "cannon":
        import_cannon()
    peer = load_reference_script("baselines")[name]
    labels, mean, deviation = standardize_labels(train)

    def make_pca(component_count, **keywords):
        return PCA(min(component_count, len(labels) - 1), **keywords)

    # The peers' 60 components exceed the rank of a small training set.
    with patch.dict(peer.__globals__, PCA=make_pca):
        estimates = peer(prepare_flux(train), labels, prepare_flux(test)) * deviation + mean
    estimates[:, 0] = 10 ** estimates[:, 0]
    return estimates


def compute_peer_errors(name, train, test):
    """Return a peer's absolute errors on ``test``, shape (n_stars, 3)."""
    return abs(run_peer(name, train, test) - get_label_array(test))


def measure_cannon_seconds_per_star(stars):
    """Time The Cannon's inference on flux that is already at rest and normalized."""
    dataset, model = import_cannon()
    flux, labels = prepare_flux(stars), standardize_labels(stars)[0]
    ids, ivar = np.arange(len(flux)), np.full(flux.shape, 50.0**2)
    with contextlib.redirect_stdout(io.StringIO()):
        data = dataset.Dataset(np.arange(flux.shape[1]), ids, flux, ivar, labels, ids, flux, ivar)
        data.set_label_names(list(LABELS))
        cannon = model.CannonModel(2, useErrors=False)
        cannon.fit(data)
        return measure_seconds(cannon.infer_labels, data) / len(flux)
