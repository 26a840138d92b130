import astropy.units as u
import numpy as np
import pytest
from astropy.table import QTable

from stellarlsu import evaluate
from stellarlsu.errors import LabelError

ESTIMATES = QTable(
    {
        "id": ["11", "12", "13", "14", "15"],
        "file": [f"night/{name}.fits" for name in "abcde"],
        "teff": [5000, 6000, 7000, np.nan, 4000] * u.K,
        "teff_err": [20, 20, 200, np.nan, 1] * u.K,
        "feh": [0, -1, -2, np.nan, 0] * u.dex,
        "snr": [10.0, 20, 30, 40, 50],
    }
)
LABELS = {
    "obsid": [14, 13, 12, 11],
    "TEFF": [5500, 7100, 5960, 5030],
    "[Fe/H]": [0, -9999, -1.2, 0.1],
}


def test_metrics_match_closed_form():
    result = evaluate(ESTIMATES, LABELS)
    teff, log_teff, feh = (result.loc[name] for name in ("teff", "log_teff", "feh"))
    assert (teff["ME"], teff["MAE"], teff["SD"]) == pytest.approx((30, 170 / 3, (9800 / 3) ** 0.5))
    assert (teff["unit"], teff["n"], teff["no_estimate"], teff["coverage"]) == ("K", 3, 1, 1 / 3)
    assert log_teff["MAE"] == pytest.approx(np.log10(5030 / 5000 * 6000 / 5960 * 7100 / 7000) / 3)
    assert (feh["MAE"], feh["n"], result.meta["unmatched"]) == pytest.approx((0.15, 2, 1))


def test_metrics_are_binned_by_snr_or_label():
    by_snr = evaluate(ESTIMATES, LABELS, by="snr", bins=[0, 25, 50]).loc["teff"]
    assert by_snr["MAE"].tolist() == [35, 100]
    by_teff = evaluate(ESTIMATES, LABELS, by="teff", bins=2).loc["teff"]
    assert (by_teff["MAE"].tolist(), by_teff["teff_max"][-1]) == ([30, 70], 7100)


def test_percent_escaped_file_names_are_matched():
    table = QTable({"file": ["%CE%B1Cen.txt"], "teff": [5800] * u.K}, meta={"ESCAPED": "percent"})
    assert evaluate(table, {"file": ["αCen.txt"], "teff": [5790]}).loc["teff"]["ME"] == -10


def test_stack_results_match_labels_after_sorting_and_filtering(paper_model, test_stars):
    table, labels = paper_model.predict(test_stars[0]), test_stars[1]
    hot_mask = table["teff"] > 6000 * u.K
    expected = abs(table["teff"] - labels["teff"])[hot_mask].mean().value
    table = table[hot_mask]
    assert evaluate(table, labels[hot_mask]).loc["teff"]["MAE"] == pytest.approx(expected)
    table.sort("snr")
    assert evaluate(table, labels).loc["teff"]["MAE"] == pytest.approx(expected)


def test_unmatched_labels_raise_label_error():
    with pytest.raises(LabelError, match="match no spectrum"):
        evaluate(ESTIMATES, {"obsid": [1], "teff": [5000]})
    with pytest.raises(LabelError, match="need an ID"):
        evaluate(ESTIMATES, {"teff": [5000] * 5})
