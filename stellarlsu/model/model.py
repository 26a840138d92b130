"""The `Model` facade: a recipe, and the pipeline that was fitted from it."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

lazy import astropy.units as u
lazy from astropy.table import QTable
lazy from sklearn.base import clone
lazy from specutils import Spectrum, SpectrumList

from stellarlsu.errors import InputError, ModelFileError
from stellarlsu.io.options import ReadKeywords, ReadOptions
from stellarlsu.model.predictor import UNSAVED_NAME, Predictor
from stellarlsu.model.presets import get_preset
from stellarlsu.model_file.file import (
    SavedModel,
    compute_model_name,
    normalize_recipe,
    read_model,
    write_model,
)
from stellarlsu.pipeline.fitted import FittedPipeline
from stellarlsu.pipeline.prediction import PredictionState
from stellarlsu.workers import open_workers
lazy from stellarlsu.calibration.labels import load_calibration_set
lazy from stellarlsu.calibration.report import generate_calibration_warnings
lazy from stellarlsu.calibration.run import calibrate_pipeline
lazy from stellarlsu.io.star_selection import select_star
lazy from stellarlsu.model.best_fit import compute_best_fit
lazy from stellarlsu.model.description import format_html, format_text
lazy from stellarlsu.model.explanation import explain_estimate, rebuild_flux
lazy from stellarlsu.model.feature_tables import build_feature_table
lazy from stellarlsu.model.recipe import edit_transforms
lazy from stellarlsu.model.synthesis import synthesize_spectrum
lazy from stellarlsu.training.checks import generate_training_warnings
lazy from stellarlsu.training.plans import build_plans
lazy from stellarlsu.training.run import Trainer
lazy from stellarlsu.training.training_set import TrainingSet

_STEP_NAMES = ("transforms", "selector", "regressor")
_PARAMETER_NAMES = (*_STEP_NAMES, "resamples", "sample_size")


class Model:
    """Estimates stellar labels from spectra: transform, select, regress.

    A step is a plugin's name, a dict of ``name`` and parameters, an object, or a dict from label
    to one of those (with "default" for the other labels). Steps left out are the default recipe's.

    Parameters
    ----------
    transforms : sequence of steps, optional
        They must put all spectra on one grid. If the last yields spectra, the features are pixels.
    selector : step, optional
        Any scikit-learn selector, or "none" to keep every feature. By default the regressor's own
        choice: "relevance" for "local", "lasso_lars" for "ols", and otherwise none.
    regressor : step, optional
        Any scikit-learn regressor works in memory; only plugins can be saved.
    resamples : int, optional
        How often to repeat the selection on random subsets, for the stability in `features`.
    sample_size : int, optional
        About the most training stars to hold in memory. They determine the features and the
        errors; all other stars add to the regression, in one more pass.

    Attributes
    ----------
    selectors_ : dict
        After `fit`: each label's fitted selector, with its scores and history.

    Examples
    --------
    >>> from stellarlsu.simulate import simulate_spectra
    >>> model = Model().fit(*simulate_spectra(200))
    >>> spectra, labels = simulate_spectra(3, seed=1)
    >>> table = model.predict(spectra)
    >>> table.colnames[:5], table["teff"].unit
    (['id', 'teff', 'teff_err', 'teff_err_stat', 'teff_err_sys'], Unit("K"))
    """

    def __init__(
        self,
        transforms: Sequence[Any] | None = None,
        selector: Any = None,
        regressor: Any = None,
        *,
        resamples: int = 0,
        sample_size: int = 20_000,
    ) -> None:
        default = get_preset("default")
        if isinstance(transforms, str | Mapping):
            raise InputError("transforms must be a list, such as ['rest_frame', 'rebin'].")
        self.transforms = list(default["transforms"] if transforms is None else transforms)
        self.selector = default["selector"] if selector is None else selector
        self.regressor = default["regressor"] if regressor is None else regressor
        self.resamples = resamples
        self.sample_size = sample_size
        self._trained: FittedPipeline | None = None
        self._recipe: dict[str, Any] = {}
        self._name = ""

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """Return the recipe of Li et al. (2015): packets, lasso with backward selection, OLS.

        Parameters
        ----------
        **changes
            Arguments of `Model` to use in place of the paper's.

        Examples
        --------
        >>> Model.paper().selector["teff"]["n_features_to_select"]
        23
        """
        return cls(**(get_preset("paper") | changes))

    @classmethod
    def sparse(cls, **changes: Any) -> Self:
        """Return the default recipe with at most 153 features, few enough to read one by one.

        Parameters
        ----------
        **changes
            Arguments of `Model` to use in place of the preset's.

        Examples
        --------
        >>> Model.sparse().regressor
        'local'
        """
        return cls(**(get_preset("sparse") | changes))

    def with_transforms(
        self,
        *,
        before: Mapping[str, Any] | None = None,
        after: Mapping[str, Any] | None = None,
        replace: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return an untrained copy of the recipe, with transforms inserted or replaced.

        Parameters
        ----------
        before, after, replace : dict, optional
            From the name of one of the transforms to a new step, or a list of them. Replacing a
            step with "none" removes it.

        Examples
        --------
        >>> Model().with_transforms(replace={"match_resolution": "none"}).transforms[:2]
        ['rest_frame', 'rebin']
        """
        transforms = edit_transforms(self.transforms, before=before, after=after, replace=replace)
        parameters: dict[str, Any] = self.get_params() | {"transforms": transforms}
        return type(self)(**copy.deepcopy(parameters))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the arguments of `Model`, as scikit-learn's estimators do.

        Examples
        --------
        >>> Model(regressor="ols").get_params()["regressor"]
        'ols'
        """
        return {name: getattr(self, name) for name in _PARAMETER_NAMES}

    def __sklearn_clone__(self) -> Self:
        return type(self)(**clone(self.get_params(), safe=False))

    def fit(
        self,
        spectra: Any,
        labels: Any,
        *,
        names: Sequence[str] | None = None,
        columns: Mapping[str, str] | None = None,
        validation: tuple[Any, ...] | None = None,
        synthetic: bool | str | Sequence[str] | None = None,
        radial_velocity: Any = None,
        medium: str | None = None,
        resolving_power: Any = None,
        wavelength_unit: Any = None,
        format: str | None = None,
        hdu: int | str | None = None,
        spectrum_columns: Mapping[str, int | str] | None = None,
        exclude: Any = None,
        n_jobs: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> Self:
        """Train on labelled spectra.

        Parameters
        ----------
        spectra
            As in `predict`.
        labels : table or path-like
            Joined to files by ID or file name, and to a stack by row. Columns such as
            ``teff_err`` weight the stars, ``star`` keeps repeat observations on one side of every
            split, and ``rv`` gives velocities. A star is left out for each label that it lacks.
            Repeats without a name are found by position, labels or spectrum, and counted in
            `summary`. A ``source`` column names each spectrum's library, each with its own
            instrument and label scale; the largest real one sets the model's. Columns such as
            ``teff_err_sys`` give the errors of that scale, which the estimates inherit.
        names : sequence of str, optional
            The labels to fit. By default those of teff, logg and feh that the table has.
        columns : dict, optional
            The table's column for a label, or for "id", "file", "rv", "star" or "source".
        validation : tuple, optional
            Spectra, labels and, optionally, radial velocities of stars that guide the selector.
            By default it splits some off the training stars.
        synthetic : bool, str or sequence of str, optional
            True if the spectra are models, or the names of the sources that are. A model of
            synthetic spectra alone adds their mismatch to a real star's errors. Beside real stars
            they are tied to those, and used only where no real star is near. By default, spectra
            that look synthetic are taken to be so, with a warning.
        radial_velocity, medium, resolving_power, wavelength_unit, format, hdu, spectrum_columns
            As in `predict`.
        exclude, n_jobs, progress
            As in `predict`.
        client : ``dask.distributed.Client`` or str, optional
            As in `predict`. The cluster reads and accumulates stars; the selection runs here.

        Returns
        -------
        Model
            This model, trained.

        Warns
        -----
        UserWarning
            If spectra had to be left out, or the model has no skill for a label.
        """
        options = ReadOptions.from_keywords(
            radial_velocity=radial_velocity,
            medium=medium,
            resolving_power=resolving_power,
            wavelength_unit=wavelength_unit,
            format=format,
            hdu=hdu,
            spectrum_columns=spectrum_columns,
            exclude=exclude,
        )
        training_set = TrainingSet.load(labels, options, names, columns, synthetic)
        shared_transforms, plans = build_plans(
            self.transforms, self.selector, self.regressor, training_set.table.names
        )
        chunks = training_set.list_chunks(spectra, labels)
        validation_set = (
            None if validation is None else training_set.load_validation(validation, columns)
        )
        with open_workers(n_jobs, client) as workers:
            trainer = Trainer(
                training_set,
                shared_transforms,
                plans,
                self.sample_size,
                self.resamples,
                workers,
                progress,
            )
            self._trained, self.selectors_ = trainer.train(chunks, validation_set)
        self._recipe, self._name = normalize_recipe(self.get_params()), ""
        for message in generate_training_warnings(self.summary):
            warnings.warn(message, stacklevel=2)
        return self

    def calibrate(
        self,
        spectra: Any,
        labels: Any,
        *,
        names: Sequence[str] | None = None,
        columns: Mapping[str, str] | None = None,
        radial_velocity: Any = None,
        medium: str | None = None,
        resolving_power: Any = None,
        wavelength_unit: Any = None,
        format: str | None = None,
        hdu: int | str | None = None,
        spectrum_columns: Mapping[str, int | str] | None = None,
        exclude: Any = None,
        n_jobs: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> Self:
        """Return a new model for the instrument and label scale of ten or more labelled stars.

        It fits the instrument's line profile and systematic residuals, the labels' offsets and
        trends, and new errors and flag limits. Stars unlike the calibration stars keep this
        model's labels. ``summary["calibration"]`` has the left-out errors before and after.

        Parameters
        ----------
        spectra, labels, columns
            As in `fit`. Labels may be missing for some stars, or for all.
        names : sequence of str, optional
            The labels to calibrate. By default those of the model that the table has.
        radial_velocity, medium, resolving_power, wavelength_unit, format, hdu, spectrum_columns
            As in `predict`.
        exclude, n_jobs, client, progress
            As in `predict`.

        Returns
        -------
        Model
            The calibrated model. This one is unchanged.

        Raises
        ------
        InputError
            If fewer than ten stars are usable, or they lie outside the model's range.

        Examples
        --------
        >>> from stellarlsu.simulate import simulate_spectra
        >>> model = Model().fit(*simulate_spectra(200))
        >>> model.calibrate(*simulate_spectra(20, seed=1)).summary["calibration"]["stars"]
        20
        """
        options = ReadOptions.from_keywords(
            radial_velocity=radial_velocity,
            medium=medium,
            resolving_power=resolving_power,
            wavelength_unit=wavelength_unit,
            format=format,
            hdu=hdu,
            spectrum_columns=spectrum_columns,
            exclude=exclude,
        )
        calibration_set = load_calibration_set(self._pipeline, labels, names, columns, options)
        chunks = calibration_set.list_chunks(spectra, labels)
        with open_workers(n_jobs, client) as workers:
            pipeline = calibrate_pipeline(
                self._pipeline, calibration_set, chunks, workers, progress
            )
        model = type(self)(**copy.deepcopy(self.get_params()))
        model._recipe, model._trained = copy.deepcopy(self._recipe), pipeline
        for message in generate_calibration_warnings(pipeline.summary["calibration"]):
            warnings.warn(message, stacklevel=2)
        return model

    def predict(
        self,
        spectra: Any,
        *,
        radial_velocity: Any = None,
        medium: str | None = None,
        resolving_power: Any = None,
        wavelength_unit: Any = None,
        format: str | None = None,
        hdu: int | str | None = None,
        spectrum_columns: Mapping[str, int | str] | None = None,
        exclude: Any = None,
        priors: Any = None,
        keep: Sequence[str] = (),
        combine: Any = None,
        n_jobs: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> QTable:
        """Estimate the labels of spectra, with errors and flags.

        Parameters
        ----------
        spectra : spectra or path-like
            A `~specutils.Spectrum` (one star or a stack), any iterable of them, or files,
            directories and glob patterns.
        radial_velocity : `~astropy.units.Quantity`, table or path-like, optional
            One velocity, one for each star, or a table to join. By default each spectrum's own;
            where that is unknown, it is measured from the lines.
        medium : {"vacuum", "air"}, optional
            By default from each spectrum's metadata, or else inferred from the line positions.
        resolving_power : float or array, optional
            By default from each spectrum's metadata, or else measured from the line widths.
        wavelength_unit : str or `~astropy.units.Unit`, optional
            For files that do not state one.
        format : str, optional
            The name of the reader plugin for files. By default their content decides.
        hdu : int or str, optional
            The FITS extension that holds the spectrum, by number or name.
        spectrum_columns : dict, optional
            The files' columns, as ``columns`` in `~stellarlsu.read`: ``{"flux": "OPT_FLAM"}``.
        exclude : `~astropy.units.Quantity`, optional
            Ranges of wavelength at rest, in vacuum, to leave out: ``[(6555, 6575)] * u.AA``.
        priors : dict, table or path-like, optional
            What is known of the labels already: a value and its error, each one for all spectra or
            one for each, as in ``{"logg": (2.4, 0.05)}``; or a table with columns such as ``logg``
            and ``logg_err``, joined as labels are, where a star without a row has no prior. An
            error of 0 fixes the label, and the other labels follow by their correlations.
        keep : sequence of str, optional
            Header cards to add as columns. One with the name of a result, such as SNR, becomes
            ``card_SNR``.
        combine : bool, str, sequence or table, optional
            Which spectra to fit together as one star: all (True), those within 1″ ("position"),
            those whose files name the same star ("star"), or those with equal keys, given one for
            each spectrum or as the ``star`` column of a table to join.
        n_jobs : int, optional
            How many cores to use; by default all.
        client : ``dask.distributed.Client`` or str, optional
            A Dask client, or a scheduler's address, to do the work in place of the local cores.
        progress : bool, optional
            Whether to show a progress bar; by default only on a terminal.

        Returns
        -------
        `~astropy.table.QTable`
            One row for each spectrum, in order. One without an estimate has NaN labels, a flag
            and a ``reason``. It has ``ra``, ``dec`` and ``mjd`` if any file does, and with
            ``priors`` a column of that name lists each star's. Its ``meta`` names the ``model``,
            the ``options`` that were supplied, and the ``rv_frame``.

        Raises
        ------
        InputError
            If no spectrum at all can be read, or none reaches the model's range.

        Examples
        --------
        >>> model = Model.read("lamost")
        >>> spectrum = model.synthesize(teff=5800, logg=4.4, feh=0)
        >>> table = model.predict(spectrum, priors={"teff": (5800, 0)})
        >>> table["teff"][0], table.meta["options"]
        (<Quantity 5800. K>, {'priors': 'teff = 5800 +/- 0 K'})
        """
        options = ReadOptions.from_keywords(
            radial_velocity=radial_velocity,
            medium=medium,
            resolving_power=resolving_power,
            wavelength_unit=wavelength_unit,
            format=format,
            hdu=hdu,
            spectrum_columns=spectrum_columns,
            keep=keep,
            combine=combine,
            exclude=exclude,
            priors=priors,
        )
        predictor = Predictor(self, options)
        with open_workers(n_jobs, client) as workers:
            return predictor.predict_table(spectra, workers, progress)

    def best_fit(
        self,
        spectrum: Any,
        *,
        star: int | str | None = None,
        n_jobs: int | None = None,
        client: Any = None,
        progress: bool | None = None,
        **keywords: Unpack[ReadKeywords],
    ) -> Spectrum | SpectrumList:
        """Return the model spectrum that fits an observed one, pixel for pixel.

        It has the star's velocity, line width and continuum. Priors change the labels in its
        ``meta``, but not the fit. `stellarlsu.plots.fit` draws it.

        Parameters
        ----------
        spectrum : spectra or path-like
            As in `predict`.
        star : int or str, optional
            To fit only one of several stars: its row of `predict`'s table, or its ID as text.
        n_jobs, client, progress, **keywords
            The keywords of `predict`.

        Returns
        -------
        `~specutils.Spectrum` or `~specutils.SpectrumList`
            On the observed axis and in the observed flux unit: a stack for a stack, and a list for
            orders, arms or separate spectra. The ``mask`` marks the pixels that are masked,
            telluric, excluded, outlying, or beyond the model's range, where the flux is NaN.
            ``meta`` holds the columns of `predict`, and as ``observed`` the flux to take residuals
            from, which is smoothed to the model's resolution if it is sharper.

        Raises
        ------
        InputError
            If the only star has no estimate. Among several, such a star is wholly masked.

        Examples
        --------
        >>> model = Model.read("lamost")
        >>> spectrum = 250 * model.synthesize(teff=5800, logg=4.4, feh=0)
        >>> fit = model.best_fit(spectrum)
        >>> residual = (fit.meta["observed"] / fit.flux - 1)[~fit.mask]
        >>> fit.shape == spectrum.shape, bool(residual.std() < 0.01)
        (True, True)
        """
        predictor = Predictor(self, ReadOptions.from_keywords(**keywords))
        with open_workers(n_jobs, client) as workers:
            return compute_best_fit(predictor, spectrum, star, workers, progress)

    def synthesize(self, **labels: Any) -> Spectrum:
        """Return the normalised spectrum that the model expects of a star with these labels.

        The continuum runs along the highest points at the model's resolution, so in the crowded
        blue of a cool star it is a pseudo-continuum.

        Parameters
        ----------
        **labels : float, array or `~astropy.units.Quantity`
            Every one of `labels`. Bare numbers are in the model's `units`.

        Returns
        -------
        `~specutils.Spectrum`
            On the grid `wavelength`, at rest and in vacuum; a stack if any label is an array.
            Telluric bands are masked, and so are pixels that no training star showed.

        Raises
        ------
        InputError
            If a label is missing, has a wrong unit, or is outside the training stars' range.

        Warns
        -----
        UserWarning
            If no training star has labels near these, although each is within its range.

        Examples
        --------
        >>> import astropy.units as u
        >>> stars = Model.read("lamost").synthesize(teff=[5800, 6500] * u.K, logg=4.3, feh=0)
        >>> stars.shape[0], stars.meta["medium"]
        (2, 'vacuum')
        """
        return synthesize_spectrum(self._pipeline, labels)

    def features(self, label: str = "teff", *, by: str = "feature") -> QTable:
        """Tabulate the features that a label's estimate rests on.

        Parameters
        ----------
        label : str, optional
            One of `labels`.
        by : {"feature", "line"}, optional
            With "line", a row for each named ``line`` or band and one for "the rest". A feature
            counts for the line that takes most of its span; importances add in quadrature.

        Returns
        -------
        `~astropy.table.QTable`
            For each selected feature: its wavelength and span (at rest, in vacuum), sub-band,
            ``coefficient`` (on log10 Teff for "teff"; the training stars' mean, if it differs by
            star), ``importance`` (the root mean square of its contribution), ``stability`` (see
            ``resamples``) and the ``lines`` that it covers.
        """
        return build_feature_table(self._pipeline, label, by)

    def explain(
        self,
        spectrum: Any,
        label: str = "teff",
        *,
        by: str = "feature",
        star: int | str | None = None,
        **keywords: Unpack[ReadKeywords],
    ) -> QTable:
        """Tabulate what each feature, or each line, adds to one star's estimate.

        Parameters
        ----------
        spectrum : spectra or path-like
            As in `predict`.
        label : str, optional
            One of `labels`.
        by : {"feature", "line"}, optional
            With "line", the same total is split among the lines and bands that a star of this
            Teff shows, each a row with its name in ``line``; the last row is "the rest".
        star : int or str, optional
            If there are several spectra: the row of `predict`'s table, or the ID as text.
        **keywords
            Keywords of `predict`, such as ``radial_velocity``, ``exclude`` or ``priors``.

        Returns
        -------
        `~astropy.table.QTable`
            A row for each feature, the largest ``contribution`` first: the star's ``coefficient``
            times the feature's ``value`` less its ``mean`` over the training stars. For Teff that
            product is ``log_contribution``, in dex, and ``contribution`` divides the difference
            in K in the same proportions. ``observed`` is the fraction of the row's span that was
            kept as observed, and ``inferred`` the fraction that the spectrum model supplied, as it
            does everywhere for another spectrograph. ``covered`` is the fraction that the fit used.

            The contributions add up to ``meta["estimate"] - meta["baseline"]``. The baseline is
            the sum of four entries of ``meta``: ``mean_spectrum``, which is what this star's
            formula gives for that, and the steps from the ``formula``'s value to the estimate,
            ``from_fit``, ``from_calibration`` and ``from_priors``.

        Examples
        --------
        >>> from stellarlsu.simulate import simulate_spectra
        >>> model = Model.paper().fit(*simulate_spectra(200), names=["teff"])
        >>> table = model.explain(simulate_spectra(1, seed=1)[0])
        >>> total = table.meta["baseline"] + table["contribution"].sum()
        >>> len(table), bool(abs(total / table.meta["estimate"] - 1) < 1e-12)
        (23, True)
        """
        state = self._predict_star(spectrum, star, keywords)
        return explain_estimate(self._pipeline, state, label, by)

    def rebuild(
        self,
        spectrum: Any = None,
        label: str = "teff",
        *,
        features: Any = None,
        star: int | str | None = None,
        **keywords: Unpack[ReadKeywords],
    ) -> QTable:
        """Return a spectrum as the model sees it: at rest, on its grid and normalised.

        Parameters
        ----------
        spectrum : spectra or path-like, optional
            By default the mean of the training spectra.
        label, star, **keywords
            As in `explain`.
        features : array of int, optional
            Keep only these, from the ``feature`` column of `features`; the others count as zero.

        Returns
        -------
        `~astropy.table.QTable`
            Each pixel's ``wavelength`` and ``flux``.

        Examples
        --------
        >>> Model.read("lamost").rebuild().colnames
        ['wavelength', 'flux']
        """
        state = None if spectrum is None else self._predict_star(spectrum, star, keywords)
        return rebuild_flux(self._pipeline, state, label, features)

    def _predict_star(
        self, spectrum: Any, star: int | str | None, keywords: ReadKeywords
    ) -> PredictionState:
        """Estimate one star of the input."""
        predictor = Predictor(self, ReadOptions.from_keywords(**keywords))
        return predictor.predict_batch(select_star(predictor.options, spectrum, star))

    def write(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Save the model as an ASDF file, which holds no training spectrum.

        Parameters
        ----------
        path : path-like
            The file is written atomically.
        overwrite : bool, optional
            Whether to replace an existing file.
        """
        write_model(SavedModel(self._recipe, self._pipeline, self.name), path, overwrite)

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> Self:
        """Load a model.

        Parameters
        ----------
        source : path-like
            A model file, or the name of a bundled model: "general", "lamost" or "miles".

        Examples
        --------
        >>> Model.read("lamost").labels
        ('teff', 'logg', 'feh')
        """
        saved = read_model(source)
        model = cls(**copy.deepcopy(saved.recipe))
        model._recipe, model._trained, model._name = saved
        return model

    @property
    def _pipeline(self) -> FittedPipeline:
        if self._trained is None:
            raise InputError("The model is not trained. Call fit, or load one with Model.read.")
        return self._trained

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the labels that the model estimates."""
        return tuple(self._pipeline.label_names)

    @property
    def units(self) -> dict[str, str]:
        """Each label's unit, in astropy's notation."""
        return {label.name: label.unit for label in self._pipeline.labels}

    @property
    def wavelength(self) -> u.Quantity:
        """The model's grid of wavelengths, at rest and in vacuum."""
        return self._pipeline.grid * u.AA

    @property
    def summary(self) -> dict[str, Any]:
        """The stars used and left out, and each label's range and held-out error."""
        return self._pipeline.summary

    @property
    def name(self) -> str:
        """The start of the model file's checksum, which result tables record."""
        if not self._name:
            try:
                self._name = compute_model_name(self._recipe, self._pipeline)
            except ModelFileError:
                self._name = UNSAVED_NAME
        return self._name

    def __repr__(self) -> str:
        return format_text(self._get_steps(), self._trained)

    def _repr_html_(self) -> str:
        return format_html(self._get_steps(), self._trained)

    def _get_steps(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STEP_NAMES}
