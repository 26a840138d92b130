import astropy.units as u
import numpy as np
from specutils import Spectrum
from stellarlsu_example.bayes import BayesLinear
from stellarlsu_example.despike import Despike
from stellarlsu_example.mrmr import MRMR

from stellarlsu import Flag
from stellarlsu.plugins import check_regressor, check_selector, check_transform


def test_plugins_pass_the_conformance_checks():
    check_transform("despike")
    check_selector("mrmr")
    check_regressor("bayes_linear")


def test_despike_masks_spikes_but_not_absorption_lines():
    flux = np.random.default_rng(0).normal(1, 0.01, 200)
    flux[[50, 120]] = 3.0, 0.3
    star = Spectrum(flux * u.Jy, np.arange(5000, 5200) * u.AA)
    assert np.flatnonzero(Despike()(star).mask).tolist() == [50]


def test_mrmr_skips_a_duplicate_feature():
    strong, weak, noise = np.random.default_rng(0).normal(size=(3, 500))
    X, y = np.column_stack([strong, strong, weak, noise]), 2 * strong + weak
    assert MRMR(2).fit(X, y).get_support(indices=True).tolist() == [0, 2]
    assert MRMR(2, redundancy=0).fit(X, y).get_support(indices=True).tolist() == [0, 1]


def test_errors_match_the_scatter_and_high_leverage_is_flagged():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    regressor = BayesLinear().fit(X, X @ [1, 2, 3] + rng.normal(0, 0.5, 2000))
    stars = np.array([[0, 0, 0], [0, 0, 30]])
    np.testing.assert_allclose(regressor.predict_errors(stars), [0.5, 0.6], rtol=0.05)
    assert regressor.predict_flags(stars).tolist() == [0, Flag.UNLIKE_TRAINING]
