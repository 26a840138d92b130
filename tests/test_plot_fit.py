import io

import astropy.units as u
import numpy as np
import pytest
from matplotlib.figure import Figure
from specutils import Spectrum, SpectrumList

from stellarlsu import Flag, plots
from stellarlsu.errors import InputError


def make_best_fit(low, high, pixel_count, unit=u.adu, **row):
    """Return an unmasked model spectrum whose observed flux is 2% higher."""
    wavelength = np.linspace(low, high, pixel_count)
    flux = 100 + 20 * np.sin(wavelength / 7)
    meta = row | {"observed": 1.02 * flux}
    return Spectrum(flux * unit, wavelength * u.AA, mask=np.zeros(pixel_count, bool), meta=meta)


def render_fit(fit, **keywords):
    figure = plots.fitted_spectrum(fit, Figure(dpi=30), **keywords)
    figure.savefig(io.BytesIO(), format="raw")
    return figure


def get_marker_positions(ax):
    return np.concatenate([line.get_xydata() for line in ax.lines if line.get_marker() == "."])


def test_short_spectrum_is_unbinned_and_masked_outlier_does_not_set_limits():
    row = {"id": "$a$", "teff": 5772.4 * u.K, "teff_err": 41 * u.K, "chi2": 1.234}
    fit = make_best_fit(4000, 5500, 1000, flags=Flag.LOW_SNR.value, **row)
    fit.meta["observed"][300], fit.mask[300] = 1e5, True
    flux_ax, residual_ax = (figure := render_fit(fit)).axes
    np.testing.assert_allclose(flux_ax.lines[1].get_ydata(), fit.flux.value)
    residual = residual_ax.lines[0].get_ydata()
    assert np.flatnonzero(np.isnan(residual)).tolist() == [300]
    np.testing.assert_allclose(residual[~fit.mask], 2)
    assert get_marker_positions(flux_ax).tolist() == [
        [fit.spectral_axis.value[300], flux_ax.get_ylim()[1]]
    ]
    assert flux_ax.get_ylim()[1] < 140
    for expected_text in (r"\$a\$", "LOW_SNR", "5772 ± 41 K", "1.23"):
        assert expected_text in figure.get_suptitle()


def test_echelle_spectrum_is_split_into_rows_and_binned_without_masked_pixels():
    fit = make_best_fit(3800, 6900, 300_000)
    fit.meta["observed"][::100], fit.mask[::100] = -1e4, True
    fit.mask[abs(fit.spectral_axis.value - 6290) < 15] = True
    axes = render_fit(fit).axes
    limits = np.ravel([ax.get_xlim() for ax in axes[::2]])
    np.testing.assert_allclose(limits, np.repeat(np.linspace(3800, 6900, 5), 2)[1:-1], atol=1)
    residual = np.concatenate([ax.lines[0].get_ydata() for ax in axes[1::2]])
    assert len(residual) < 10_000
    np.testing.assert_allclose(residual[np.isfinite(residual)], 2)
    wavelengths = np.concatenate([get_marker_positions(ax)[:, 0] for ax in axes[::2]])
    np.testing.assert_allclose([wavelengths.min(), wavelengths.max()], [6275, 6305], atol=1)


def test_arms_with_different_units_and_axis_order_are_normalized_and_skip_gap():
    blue, red = make_best_fit(4000, 4390, 2000), make_best_fit(8400, 8790, 2000, u.Jy)
    axis = red.spectral_axis.quantity.to(u.THz, u.spectral())
    red = Spectrum(red.flux, axis, meta=red.meta)
    axes = render_fit(SpectrumList([blue, red])).axes
    limits = [ax.get_xlim() for ax in axes[::2]]
    assert limits[0][0] == 4000
    assert limits[-1][1] == pytest.approx(8790)
    assert not any(low < 6000 < high for low, high in limits)
    assert all(0.5 < ax.get_ylim()[0] < ax.get_ylim()[1] < 1.5 for ax in axes[::2])


def test_wavelength_range_restricts_plot_to_overlapping_orders():
    orders = [make_best_fit(start, start + 60, 500) for start in range(5000, 6000, 50)]
    flux_ax, residual_ax = render_fit(orders, wavelength_range=[516, 522] * u.nm).axes
    np.testing.assert_allclose(flux_ax.get_xlim(), [5160, 5220], atol=0.2)
    assert all(line.get_xdata().max() < 5221 for line in residual_ax.lines[:-1])


def test_invalid_input_raises_descriptive_error():
    fit = make_best_fit(4000, 5000, 100)
    with pytest.raises(InputError, match="best_fit lacks meta"):
        render_fit(Spectrum(fit.flux, fit.spectral_axis))
    with pytest.raises(InputError, match="no fitted pixels"):
        render_fit(fit, wavelength_range=[6000, 7000] * u.AA)
