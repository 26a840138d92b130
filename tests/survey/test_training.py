import numpy as np
import pytest
from astropy.table import QTable
from sklearn.linear_model import LinearRegression
from stacks import disable_imputation

import stellarlsu as lsu
from stellarlsu.errors import InputError
from stellarlsu.io.loader import SpectrumLoader
from stellarlsu.io.options import ReadOptions
from stellarlsu.pipeline.estimator import extract_features
from stellarlsu.simulate import simulate_spectra
from stellarlsu.training import statistics

SELECTOR = {"name": "lasso_lars", "n_features_to_select": 8}


def train_model(survey, labels=None, n_jobs=1, **recipe):
    model = lsu.Model.paper(selector=SELECTOR, **{"sample_size": 60} | recipe)
    with pytest.warns(UserWarning, match="1 unreadable"):
        return model.fit(
            survey.directory, survey.labels if labels is None else labels, n_jobs=n_jobs
        )


def extract_all_features(survey, model):
    loader = SpectrumLoader(ReadOptions())
    readable = [file for file in survey.files if file.stem != "spec-050b"]
    batches = [
        batch for chunk in loader.iter_chunks(readable) for batch in loader.load_chunk(chunk)
    ]
    preprocessor = disable_imputation(model)._pipeline.preprocessor
    preprocessed_batches = [preprocessor.apply(batch).batch for batch in batches]
    return [
        np.vstack(
            [extract_features(estimator.transforms, batch).values for batch in preprocessed_batches]
        )[:, estimator.input_columns]
        for estimator in model._pipeline.estimators
    ]


@pytest.mark.parametrize(
    "regressor", ["ols", LinearRegression()], ids=["sufficient statistics", "stored features"]
)
def test_streamed_fit_equals_in_memory_least_squares(survey, regressor):
    labels = QTable.read(survey.labels)
    labels["feh"][::3] = np.nan
    error = np.random.default_rng(0).uniform(0.05, 0.3, len(labels))
    labels["logg_err"] = error
    model = train_model(survey, labels, regressor=regressor)
    counts = [model.summary["labels"][name]["stars"] for name in model.labels]
    assert counts == [160, 160, 106]
    targets = np.log10(labels["teff"].value), labels["logg"].value, labels["feh"].value
    weights = np.ones(160), 2 / (1 + (error / np.median(error)) ** 2), np.ones(160)
    for estimator, X, y, weight in zip(
        model._pipeline.estimators,
        extract_all_features(survey, model),
        targets,
        weights,
        strict=True,
    ):
        valid_mask, X = np.isfinite(y), X.astype(float)
        oracle = LinearRegression().fit(X[valid_mask], y[valid_mask], weight[valid_mask])
        np.testing.assert_allclose(estimator.regressor.predict(X), oracle.predict(X), atol=1e-4)


def test_model_is_independent_of_worker_count(survey, worker_results, monkeypatch):
    monkeypatch.setattr(statistics, "_CHUNKS_PER_TASK", 2)
    assert train_model(survey, n_jobs=2).name == train_model(survey).name
    assert worker_results


def test_stars_beyond_sample_reduce_error(survey):
    spectra, truth = simulate_spectra(100, seed=1)
    errors = []
    for skip_refit in False, True:
        with pytest.MonkeyPatch.context() as patch:
            if skip_refit:
                patch.setattr(statistics, "refit_regressor", lambda estimator, total: None)
            with pytest.warns(UserWarning, match="1 unreadable"):
                model = lsu.Model(sample_size=60).fit(survey.directory, survey.labels)
        errors.append(lsu.evaluate(model.predict(spectra), truth).loc["teff"]["MAE"])
    assert errors[0] < errors[1]


def test_unmatched_files_are_counted(survey):
    model = train_model(survey, QTable.read(survey.labels)[::4], sample_size=30)
    assert model.summary["stars"] == 40
    assert model.summary["left_out"] == {"unmatched": 120, "unreadable": 1}


def test_features_above_memory_limit_raise_error(survey, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_FEATURE_BYTES", 1000)
    model = lsu.Model.paper(selector=SELECTOR, regressor=LinearRegression(), sample_size=60)
    with pytest.raises(InputError, match=r"cannot learn from sums.*sample_size"):
        model.fit(survey.directory, survey.labels)


def test_zero_sample_size_raises_error(survey):
    with pytest.raises(InputError, match="sample_size is 0"):
        lsu.Model.paper(sample_size=0).fit(survey.directory, survey.labels)
