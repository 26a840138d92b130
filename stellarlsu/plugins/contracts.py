"""The contracts of transforms and regressors."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
lazy from sklearn.metrics import r2_score
lazy from sklearn.utils import RegressorTags, Tags, TargetTags
lazy from specutils import Spectrum

from stellarlsu.core.batch import Batch
from stellarlsu.core.features import Features
from stellarlsu.errors import InputError
from stellarlsu.numerics import Array
from stellarlsu.plugins.introspection import get_parameters
lazy from stellarlsu.core.spectrum import map_spectra, to_batch, to_spectrum

__all__ = ["Batch", "FeatureTransform", "Features", "LinearRegressor", "Regressor", "Transform"]


class Plugin:
    """An object that a model file can store, following scikit-learn's conventions.

    ``__init__`` stores each parameter in an attribute of the same name, and ``fit`` stores its
    results in attributes that end in an underscore. Both are saved, so they must be numbers,
    strings, arrays, quantities, other plugins, or lists and dicts of those.

    Attributes
    ----------
    state_version : int
        Saved with the state. Increment it when those attributes change, and implement
        `upgrade_state`.
    """

    state_version: ClassVar[int] = 1

    @classmethod
    def upgrade_state(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Convert the fitted attributes of an older ``state_version`` to the current ones."""
        return state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return get_parameters(self)

    def set_params(self, **params: Any) -> Self:
        """Set some of the constructor's arguments."""
        if unknown := params.keys() - self.get_params().keys():
            raise InputError(
                f"{type(self).__name__} has no parameter {min(unknown)!r}. "
                f"Its parameters are: {', '.join(self.get_params())}."
            )
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = (
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name].default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"


class Transform(Plugin):
    """Maps spectra to spectra. Implement either ``apply`` or ``apply_spectrum``.

    A transform leaves its input unchanged, and processes each star independently.

    In a model, the spectrum model is fitted just before the first transform that has
    ``restored_input``. Transforms before that one get the observed pixels. It and those after it
    get restored spectra: normalized, in the rest frame, on the model's grid and without gaps.

    Attributes
    ----------
    restored_input : bool
        True for a transform that changes the frame, the resolution or the grid.
    shifts_to_rest : bool
        Whether it removes the Doppler shift. A model without such a transform shifts nothing.

    Examples
    --------
    >>> class Double(Transform):
    ...     def apply(self, batch):
    ...         sigma = None if batch.sigma is None else 2 * batch.sigma
    ...         return batch.replace(flux=2 * batch.flux, sigma=sigma)
    >>> Double().apply(Batch.create([5000, 5001], [1.0, 2.0])).flux
    array([[2., 4.]])
    """

    restored_input: ClassVar[bool] = False
    shifts_to_rest: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # An inherited apply would bypass this class's apply_spectrum.
        if "apply_spectrum" in vars(cls) and "apply" not in vars(cls):
            cls.apply = Transform.apply  # type: ignore[method-assign]

    def fit(self, batches: Sequence[Batch]) -> Self:
        """Fit to a sample of the training spectra. The default does nothing."""
        return self

    def annotate(self, batch: Batch) -> Batch:
        """Add metadata from the parameters, such as the medium, to observed spectra."""
        return batch

    def apply(self, batch: Batch) -> Batch:
        """Transform a batch of spectra, as arrays. This is faster than ``apply_spectrum``."""
        return map_spectra(self.apply_spectrum, batch)

    def apply_spectrum(self, spectrum: Spectrum) -> Spectrum:
        """Transform one star's `~specutils.Spectrum`."""
        for cls in type(self).__mro__:
            if (apply := vars(cls).get("apply", Transform.apply)) is not Transform.apply:
                return to_spectrum(apply(self, to_batch(spectrum)), like=spectrum)
        raise NotImplementedError(f"{type(self).__name__} must define apply or apply_spectrum.")

    def __call__(self, spectrum: Spectrum) -> Spectrum:
        """Transform one star or a stack, propagating mask, uncertainty and metadata."""
        return to_spectrum(self.apply(to_batch(spectrum)), like=spectrum)


class FeatureTransform(Plugin, ABC):
    """Maps spectra on a common grid to `Features`. It is the last transform.

    It declares that it is linear by defining its adjoint, ``pixel_weights(weights, n_pixels)``,
    which maps rows of weights on features to weights on pixels. A model then composes it with a
    linear regressor. A subclass that overrides ``apply`` is linear only if it also overrides
    ``pixel_weights``.

    If ``fit`` has a parameter ``y``, it receives the labels as columns, NaN where missing. If it
    has a parameter ``groups``, it receives the star of each row.

    Examples
    --------
    >>> class Differences(FeatureTransform):
    ...     def apply(self, batch):
    ...         grid = batch.wavelength[0]
    ...         return Features(np.diff(batch.flux), low=grid[:-1], high=grid[1:])
    >>> Differences().apply(Batch.create([5000, 5001], [1.0, 3.0])).values
    array([[2.]])
    """

    def fit(self, batches: Sequence[Batch]) -> Self:
        """Fit to a sample of the training spectra. The default does nothing."""
        return self

    @abstractmethod
    def apply(self, batch: Batch) -> Features:
        """Compute the features of a batch of spectra."""

    def __call__(self, spectrum: Spectrum) -> Features:
        """Compute the features of one star or a stack."""
        features = self.apply(to_batch(spectrum))
        return features.first_star() if spectrum.flux.ndim == 1 else features


class Regressor(Plugin, ABC):
    """Estimates a label from features, with scikit-learn's ``fit`` and ``predict``.

    A model passes each of these keywords to the methods that have it in their signature:

    ``sample_weight``
        A weight for each value of ``y``, from the label errors.
    ``groups``
        The star of each row, for grouped splits.
    ``noise``
        Each star's median standard deviation per pixel, in the unit of the transformed flux.
    ``support``
        The selected columns, a mask like ``y``: (n_features,), or (n_labels, n_features). A
        regressor that accepts it receives every column of ``X``; others only the selected ones.
    ``features``
        `Features` with zero rows, which give the wavelength span of each column of ``X``.
    ``labels``
        All the model's labels, as a structured array. Teff is given as its base-10 logarithm.
    ``feature_weight``, ``outlier_weight``
        If the selector has them: a factor for each column of ``X``, and a weight for each row that
        is low if its labels are outliers.
    ``cross_validate``
        False if the model does not need ``held_out_`` to come from complete refits.

    These members are optional:

    ``predict_errors(X)``
        The regressor's 1σ errors, shaped like the estimates and on their scale.
    ``predict_flags(X)``
        An integer for each star, of `~stellarlsu.Flag` bits to add to the model's.
    ``formula(X)``
        Each star's linear formula, as intercepts shaped like the estimates, and coefficients
        with one more axis, for the columns of ``X``. Explanations need it.
    ``slopes_along(directions)``
        Given directions, (n_directions, n_features), it returns a function with the signature of
        ``predict``. That returns the estimates, and their directional derivatives with one more
        axis. It is for callers that propagate errors; a model does not use it.
    ``held_out_``
        Estimates for the training stars, each made without that star's group. The errors are
        calibrated on them, which saves a second fit.

    A subclass inherits no declaration that its overrides may invalidate. Overriding ``predict``
    disables ``linear``, ``predict_errors``, ``formula``, ``slopes_along`` and ``held_out_``.
    Overriding ``fit`` disables ``chunked``. The subclass may redeclare all but ``held_out_``.

    Attributes
    ----------
    joint : bool
        If true, ``y`` and the estimates have a column for each label, and missing labels are NaN.
    linear : bool
        If true, the estimates are ``X @ coef_.T + intercept_``. A model then composes them with a
        linear transform into one weight for each pixel.
    chunked : bool
        If true, it supports out-of-core training. After ``fit``, ``tally(X, y)`` returns the
        sufficient statistics of a chunk of stars, as a list of objects that support ``+`` (or
        None, if empty). ``refit(totals)`` solves from their sums over all chunks, including the
        stars of the first fit. By default, true if ``tally`` is defined.
    default_selector : str or None
        The selector of a model that was given none.
    needs_selector : bool
        If true, that selector is the lasso unless another is named, and a selector without a
        fixed feature count may select at most one feature for every two stars.

    Examples
    --------
    >>> class Mean(Regressor):
    ...     def fit(self, X, y):
    ...         self.mean_ = y.mean()
    ...         return self
    ...     def predict(self, X):
    ...         return np.full(len(X), self.mean_)
    >>> Mean().fit(np.eye(2), np.array([1.0, 3.0])).predict(np.eye(2))
    array([2., 2.])
    """

    joint: ClassVar[bool] = False
    linear: ClassVar[bool] = False
    chunked: ClassVar[bool | None] = None
    default_selector: ClassVar[str | None] = None
    needs_selector: ClassVar[bool] = False

    @abstractmethod
    def fit(self, X: Array, y: Array) -> Self:
        """Fit to features and labels."""

    @abstractmethod
    def predict(self, X: Array) -> Array:
        """Estimate the labels."""

    def __sklearn_tags__(self) -> Any:
        return Tags("regressor", TargetTags(required=True), regressor_tags=RegressorTags())

    def score(self, X: Array, y: Array) -> float:
        """Return R², so that scikit-learn's searches can use the regressor."""
        return r2_score(y, self.predict(X))


class LinearRegressor(Regressor):
    """A regressor with one formula for all stars. Its ``fit`` sets ``coef_`` and ``intercept_``.

    Examples
    --------
    >>> class Sum(LinearRegressor):
    ...     def fit(self, X, y):
    ...         self.coef_, self.intercept_ = np.ones(X.shape[1]), 0.0
    ...         return self
    >>> Sum().fit(np.eye(2), None).predict(np.array([[1.0, 2.0]]))
    array([3.])
    """

    linear = True
    coef_: Array
    intercept_: float

    def predict(self, X: Array) -> Array:
        """Estimate the label."""
        return np.asarray(X) @ self.coef_ + self.intercept_

    def formula(self, X: Array) -> tuple[Array, Array]:
        """Return each star's intercept and coefficients."""
        return np.full(len(X), self.intercept_), np.broadcast_to(self.coef_, X.shape)
