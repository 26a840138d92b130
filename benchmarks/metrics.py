"""Accuracy and coverage statistics of estimates against reference labels."""

from typing import NamedTuple

import numpy as np
from astropy.table import Table, vstack
from report import format_label_cells, format_labels, format_number, format_ratio_cells
from stars import build_stack, get_label_array


def compute_mae(absolute_errors):
    """Return the mean over axis 0 and its standard error, s / sqrt(n). NaN is ignored."""
    star_count = np.isfinite(absolute_errors).sum(axis=0)
    standard_error = np.nanstd(absolute_errors, axis=0, ddof=1) / np.sqrt(star_count)
    return np.nanmean(absolute_errors, axis=0), standard_error


def format_mae_cells(absolute_errors):
    return format_label_cells("MAE {}", *compute_mae(absolute_errors))


def format_coverage_cells(unflagged_fraction, within_one_sigma, beyond_three_sigma):
    return {
        "Unflagged (%)": format_number(100 * unflagged_fraction, 0),
        **format_ratio_cells("{} within 1σ (%)", 100 * within_one_sigma, 0),
        **format_ratio_cells("{} beyond 3σ (%)", 100 * beyond_three_sigma, 1),
    }


class Evaluation(NamedTuple):
    """A result table, its reference labels (n_stars, 3), and their errors, (3,) or that shape."""

    table: Table
    reference: np.ndarray
    reference_error: tuple | np.ndarray = (0, 0, 0)

    @classmethod
    def from_predictions(cls, cases, name=None, **keywords):
        """Predict each of the (model, stars) ``cases``, whose data set is ``name``."""
        cases = list(cases)
        tables = [
            model.predict(build_stack(stars, name), progress=False, **keywords)
            for model, stars in cases
        ]
        reference = np.vstack([get_label_array(stars) for _, stars in cases])
        return cls(vstack(tables, metadata_conflicts="silent"), reference)

    def select_rows(self, rows):
        errors = np.broadcast_to(self.reference_error, self.reference.shape)
        return type(self)(self.table[rows], self.reference[rows], errors[rows])

    @property
    def residuals(self):
        return get_label_array(self.table) - self.reference

    @property
    def absolute_errors(self):
        return abs(self.residuals)

    @property
    def mae(self):
        return np.nanmean(self.absolute_errors, axis=0)

    @property
    def no_estimate_count(self):
        return int(np.isnan(self.residuals).any(axis=1).sum())

    @property
    def unflagged_mask(self):
        return np.asarray(self.table["flags"]) == 0

    def compute_coverage(self, sigma_count):
        """Return the fraction of stars within ``sigma_count`` errors; NaN counts as outside."""
        errors = np.hypot(get_label_array(self.table, "_err"), self.reference_error)
        return np.mean(self.absolute_errors <= sigma_count * errors, axis=0)

    def compute_unflagged_coverage(self):
        """Return the unflagged fraction, and of those the fractions within 1σ and beyond 3σ."""
        unflagged = self.select_rows(self.unflagged_mask)
        within, beyond = unflagged.compute_coverage(1), 1 - unflagged.compute_coverage(3)
        return self.unflagged_mask.mean(), within, beyond

    def format_cells(self):
        return {
            "Stars": f"{len(self.reference):,}",
            "No estimate": self.no_estimate_count,
            **format_mae_cells(self.absolute_errors),
            **format_label_cells("Bias {}", np.nanmedian(self.residuals, axis=0)),
            **format_coverage_cells(*self.compute_unflagged_coverage()),
        }

    def check_mae(self, max_mae, source=""):
        # The targets are rounded, so the figures are compared as printed.
        rounded = [self.mae[0].round(), *self.mae[1:].round(3)]
        return {f"MAE of {format_labels(max_mae)}{source}": np.less_equal(rounded, max_mae).all()}

    def check_coverage(self):
        unflagged_fraction, within, beyond = self.compute_unflagged_coverage()
        return {
            "80% unflagged": unflagged_fraction >= 0.8,
            "60 to 80% of those within 1σ": (abs(within - 0.7) <= 0.1).all(),
            "at most 5% of those beyond 3σ": (beyond <= 0.05).all(),
        }
