"""What the classifiers share: reading tables and labels, precision, warnings and progress."""

import contextlib
import dataclasses
import numbers
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import narwhals.stable.v2 as nw
import numpy as np
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, assert_all_finite, check_random_state, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jlogit import likelihoods, links, regression, storage
from jlogit._core import checks, status
from jlogit._core.arrays import describe_first
from jlogit._core.extras import require
from jlogit._data import frames
from jlogit.sklearn import _reading

T = TypeVar("T")

_LINKS = {link.name: link for link in (links.logit, links.probit, links.cloglog, links.cauchit)}


class ConvergenceWarning(regression.ConvergenceWarning, exceptions.ConvergenceWarning):
    """A fit did not converge. A filter for jlogit's or for scikit-learn's warning catches it."""


class Classifier(ClassifierMixin, BaseEstimator):
    """A classifier of the rows of a table. A subclass gives `fit` and `predict_log_proba`."""

    classes_: np.ndarray
    n_features_in_: int
    _columns: list[Any] | None = None

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log-probability of each of `classes_`: ``(rows, classes)``."""
        raise NotImplementedError

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`: ``(rows, classes)``."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The weighted share of rows whose label is predicted."""
        X, y, weights = _reading.counted(X, y, {"sample_weight": sample_weight})
        return float(super().score(X, y, **weights))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(storage.estimator_state(type(self), state))

    def __sklearn_clone__(self) -> Self:
        clone: Any = super().__sklearn_clone__()
        # A link is static by identity, so every copy of a custom one would compile.
        if isinstance(link := getattr(self, "link", None), links.Link):
            clone.set_params(link=link)
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        return getattr(self, "_is_fitted", hasattr(self, "coef_"))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        assert tags.classifier_tags is not None
        tags.classifier_tags.multi_class = self._why_binary() is None
        return tags

    def _why_binary(self) -> str | None:
        """The argument that rules out more than two classes, with its remedy."""
        return None

    def _fitted(self) -> Self:
        self._is_fitted = True
        return self

    def _read_training(
        self, X: Any, y: Any, sample_weight: Any, classes: Any = None
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        """Rows, class indices and weights. Sets the columns and the classes of a new fit."""
        # If the fit fails, the new columns and classes must not be paired with the old model.
        self._is_fitted = False
        x, labels, weight = self._read_labelled(X, y, sample_weight, reset=True)
        self.classes_ = np.unique(labels if classes is None else _reading.labels(classes))
        if len(self.classes_) < 2:
            remedy = ", which partial_fit takes as classes=" * hasattr(self, "partial_fit")
            raise ValueError(
                f"y holds only one class, {listed(self._class_names)}; a fit needs two{remedy}."
            )
        if len(self.classes_) > 2 and (cause := self._why_binary()):
            raise ValueError(
                f"y has {len(self.classes_)} classes. Only binary classification is supported "
                f"with {cause}, or wrap the estimator in sklearn.multiclass.OneVsRestClassifier."
            )
        if categorical := frames.categorical(X):
            status.warn(
                f"X has the categorical {frames.listed(categorical)}, whose levels are taken as "
                "numbers, as in scikit-learn. Give each level a column with OneHotEncoder, or use "
                "astype(float) to keep the numbers.",
                UserWarning,
            )
        return x, self._indices(labels, weight), weight

    def _read_labelled(
        self, X: Any, y: Any, sample_weight: Any, *, reset: bool
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        """Rows, labels and weights. A row of weight 0 may hold anything."""
        if (shape := np.asarray(y).shape)[1:] == (2,):
            raise ValueError(
                f"y should be a 1d array of labels, and has shape {shape}. If it is one-hot, pass "
                f"y[:, 1]. {_reading.FOR_COUNTS}"
            )
        is_ignored = _reading.ignored(sample_weight, y)
        x, labels = self._validated(X, _reading.labels(y, is_ignored), is_ignored, reset=reset)
        try:
            check_classification_targets(labels)
        except ValueError as error:
            if labels.dtype.kind == "f" and 0 <= labels.min() <= labels.max() <= 1:
                raise ValueError(f"{error} {_reading.FOR_COUNTS}") from None
            raise
        return x, labels, _reading.weights(sample_weight, len(labels))

    def _read_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._validated(X, "no_validation", None, reset=False)

    def _validated(self, X: Any, y: Any, is_ignored: _reading.Ignored, *, reset: bool) -> Any:
        frame = nw.from_native(X, eager_only=True, pass_through=True)
        columns = frame.columns if isinstance(frame, nw.DataFrame) else None
        if columns is not None:
            _reading.refuse_dates(frame)
        try:
            result: Any = validate_data(
                self,
                X,
                y,
                reset=reset,
                accept_sparse="csr" if get_tags(self).input_tags.sparse else False,
                dtype=[np.float64, np.float32],
                ensure_all_finite=is_ignored is None,
            )
            if is_ignored is not None:
                result = _reading.tamed(result[0], is_ignored), result[1]
                assert_all_finite(result[0], input_name="X")
        except (TypeError, ValueError) as error:
            if columns is not None and (reset or columns == self._columns):
                _reading.name_bad_columns(frame, is_ignored, error)
            raise
        if reset:
            self._columns = columns
        elif None not in (columns, self._columns) and columns != self._columns:
            # scikit-learn compares only names that are strings.
            raise ValueError(
                f"X has the columns {listed(columns or [])}, but the fit had "
                f"{listed(self._columns or [])}; give the same ones in the same order."
            )
        return result

    def _indices(self, labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
        is_new = ~np.isin(labels, self.classes_)
        if (is_bad := is_new & (weight > 0)).any():
            raise ValueError(
                f"{describe_first('y', labels, is_bad)}, which is not among the classes "
                f"{listed(self._class_names)}."
            )
        return np.where(is_new, 0, np.searchsorted(self.classes_, labels)).astype(np.int32)

    @property
    def _is_binary(self) -> bool:
        return len(self.classes_) == 2

    def _likelihood(self, link: links.Link) -> likelihoods.Likelihood:
        return likelihoods.resolve(None, link, None if self._is_binary else len(self.classes_))

    def _named(self, record: T) -> T:
        """A model or a belief that knows the columns of the frame that was fitted."""
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        return dataclasses.replace(record, feature_names=names)  # pyright: ignore[reportArgumentType]

    @property
    def _class_names(self) -> list[str]:
        return [str(label) for label in self.classes_]

    @property
    def _feature_names(self) -> list[str]:
        return [str(name) for name in self._columns or []] or [
            f"x{j}" for j in range(self.n_features_in_)
        ]


def read_link(link: Any) -> links.Link:
    return link if isinstance(link, links.Link) else _LINKS[checks.choice("link", link, _LINKS)]


def binary_link(link: Any) -> str | None:
    """What `Classifier._why_binary` says of this link."""
    return None if link in ("logit", links.logit) else f"link={link!r}; leave link out"


def coef_and_intercept(model: regression.Logistic) -> tuple[np.ndarray, np.ndarray]:
    """A model's arrays in scikit-learn's shapes."""
    return np.array(model.coef.T, ndmin=2, order="C"), np.array(model.intercept, ndmin=1)


def read_key(random_state: Any) -> jax.Array:
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))


def number(
    name: str, value: Any, low: float, high: float = np.inf, *, above: bool = False
) -> float:
    """`value` from `low`, or `above` it, to `high`. Unlike `checks.number` it may be infinite."""
    value_or_nan = float(value) if isinstance(value, numbers.Real) else np.nan
    if not low <= value_or_nan <= high or (above and value == low):
        bounds = f"above {low}" if above else f"of at least {low}"
        bounds += "" if high == np.inf else f" and at most {high}"
        raise ValueError(f"{name} is {value!r}; give a number {bounds}.")
    return value_or_nan


def stopping(tol: Any, max_iter: Any) -> tuple[Any, Any]:
    """`tol` and `max_steps`, as the functional calls take them."""
    limit = checks.count("max_iter", max_iter)
    return checks.stopping(tol, limit, limit)


def listed(values: Sequence[Any]) -> str:
    more = f" and {len(values) - 12} more" if len(values) > 12 else ""
    return ", ".join(map(repr, values[:12])) + more


def precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Compute in `dtype`, in this thread only, whatever JAX's global setting is."""
    return jax.enable_x64(bool(dtype == np.float64))


def on_host(tree: T) -> T:
    """`tree` in NumPy arrays, which unlike JAX's stay float64 when they are unpickled."""
    return jax.tree.map(np.array, tree)


def warn(message: str) -> None:
    status.warn(message, ConvergenceWarning)


def reworded(message: str, terms: dict[str, str]) -> str:
    """A function's message in an estimator's terms: a replacement for each regular expression."""
    for pattern, replacement in terms.items():
        message = re.sub(pattern, replacement, message)
    return message


@contextlib.contextmanager
def rewording(terms: dict[str, str]) -> Iterator[None]:
    """Raise a function's error `reworded`."""
    try:
        yield
    except ValueError as error:
        if (message := reworded(str(error), terms)) == str(error):
            raise
        raise ValueError(message) from None


@contextlib.contextmanager
def progress(verbose: Any, total: int | None, unit: str) -> Iterator[Any]:
    """A tqdm bar, or None if `verbose` is off."""
    if not verbose:
        yield None
        return
    with require("tqdm.auto", "sklearn").tqdm(total=total, unit=unit) as bar:
        yield bar
