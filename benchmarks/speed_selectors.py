"""The least-squares selectors, and OLS, at the paper's size."""

import numpy as np
from sklearn import linear_model
from timing import Comparison, build_lamost_stack, measure_seconds

from stellarlsu.regressors import OLS
from stellarlsu.selectors import ElasticNet, ForwardStepwise, LassoLars, LassoLarsBS
from stellarlsu.transforms import Normalize, Rebin, RestFrame, WaveletPacket


def compute_coefficients(star_count):
    """Return the 3,840 level-5 coefficients of noisy LAMOST stars, and their log Teff."""
    spectra, labels = build_lamost_stack(star_count, name="lamost_train", add_noise=True)
    for step in RestFrame(), Rebin("sdss"), Normalize(clip=(0, 2)), WaveletPacket():
        spectra = step(spectra)
    return spectra.values.astype(float), np.log10(labels["teff"])


def measure_lars_path_seconds(X, y, count):
    """Time scikit-learn on standardized columns, for the steps that give ``count`` features."""
    step_count = len(LassoLars(count).fit(X, y).alphas_) - 1
    X, y = (X - X.mean(axis=0)) / X.std(axis=0), (y - y.mean()) / y.std()
    return measure_seconds(linear_model.lars_path, X, y, method="lasso", max_iter=step_count)


def compare_selectors(options):
    for star_count in [200] if options.quick else [1000, 10_000]:
        X, y = compute_coefficients(star_count)
        shape, lars_seconds = f"{star_count:,} × 3,840", measure_lars_path_seconds(X, y, 150)
        yield Comparison(
            f"LassoLars(150), {shape}",
            measure_seconds(LassoLars(150).fit, X, y),
            "lars_path",
            lars_seconds,
        )
        seconds = measure_seconds(LassoLarsBS(23, 150).fit, X, y)
        yield Comparison(f"LassoLarsBS(23, 150), {shape}", seconds, "lars_path alone", lars_seconds)
        elastic_net = ElasticNet(50).fit(X, y)
        l1_penalty, scaled = elastic_net.alphas_[-1], (X - X.mean(axis=0)) / X.std(axis=0)
        # Given the penalty, scikit-learn needs one fit; finding it would take it several.
        peer = linear_model.ElasticNet(
            l1_penalty + elastic_net.ridge, l1_ratio=l1_penalty / (l1_penalty + elastic_net.ridge)
        )
        peer_seconds = measure_seconds(peer.fit, scaled, y)
        yield Comparison(
            f"ElasticNet(50), {shape}",
            measure_seconds(elastic_net.fit, X, y),
            "scikit-learn, one penalty",
            peer_seconds,
        )
        peer_seconds = measure_seconds(
            linear_model.orthogonal_mp, scaled, y - y.mean(), n_nonzero_coefs=50
        )
        yield Comparison(
            f"ForwardStepwise(50), {shape}",
            measure_seconds(ForwardStepwise(50).fit, X, y),
            "orthogonal_mp",
            peer_seconds,
        )
        selected = X[:, elastic_net.support_]
        peer_seconds = measure_seconds(linear_model.LinearRegression().fit, selected, y)
        yield Comparison(
            f"OLS, {star_count:,} × 50",
            measure_seconds(OLS().fit, selected, y),
            "LinearRegression",
            peer_seconds,
        )
