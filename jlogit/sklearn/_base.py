"""What the classifiers share: reading tables and labels, precision, warnings and progress."""

import contextlib
import numbers
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import narwhals.stable.v2 as nw
import numpy as np
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, check_random_state, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jlogit import links, regression
from jlogit._core.arrays import describe_first
from jlogit._core.extras import require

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
        x, labels = self._read_labelled(X, y, reset=True)
        self.classes_ = np.unique(labels if classes is None else _plain(classes))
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
        return x, self._indices(labels), read_weights(sample_weight, len(labels))

    def _read_labelled(self, X: Any, y: Any, *, reset: bool) -> tuple[Any, np.ndarray]:
        x, labels = self._validated(X, _plain(y), reset=reset)
        check_classification_targets(labels)
        return x, labels

    def _read_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._validated(X, "no_validation", reset=False)

    def _validated(self, X: Any, y: Any, *, reset: bool) -> Any:
        frame = nw.from_native(X, eager_only=True, pass_through=True)
        columns = frame.columns if isinstance(frame, nw.DataFrame) else None
        if columns is not None:
            _refuse_dates(frame)
        formats = "csr" if get_tags(self).input_tags.sparse else False
        try:
            result = validate_data(
                self, X, y, reset=reset, accept_sparse=formats, dtype=[np.float64, np.float32]
            )
        except (TypeError, ValueError) as error:
            if columns is not None and (reset or columns == self._columns):
                _name_bad_columns(frame, error)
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

    def _indices(self, labels: np.ndarray) -> np.ndarray:
        is_new = ~np.isin(labels, self.classes_)
        if is_new.any():
            raise ValueError(
                f"{describe_first('y', labels, is_new)}, which is not among the classes "
                f"{listed(self._class_names)}."
            )
        return np.searchsorted(self.classes_, labels).astype(np.int32)

    @property
    def _num_classes(self) -> int | None:
        """As the functional calls count them: None for a binary model."""
        return None if len(self.classes_) == 2 else len(self.classes_)

    @property
    def _class_names(self) -> list[str]:
        return [str(label) for label in self.classes_]

    @property
    def _feature_names(self) -> list[str]:
        return [str(name) for name in self._columns or []] or [
            f"x{j}" for j in range(self.n_features_in_)
        ]


def _plain(labels: Any) -> Any:
    # scikit-learn would turn a nullable column of booleans or integers into floats.
    series = nw.from_native(labels, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return labels
    if series.null_count():
        raise ValueError(f"y contains NaN or missing labels in {series.null_count()} rows.")
    values = series.to_numpy()
    return np.array(values.tolist()) if values.dtype.kind == "O" and _is_number(values) else values


def _is_number(values: np.ndarray) -> bool:
    return len(values) > 0 and isinstance(values[0], numbers.Real | np.bool_)


def _refuse_dates(frame: Any) -> None:
    # Polars would hand them over as counts of a unit that may differ in the next frame.
    if dates := [name for name, kind in frame.schema.items() if kind.is_temporal()]:
        raise ValueError(
            f"X has dates or times in {listed(dates)}; convert them to numbers, such as days."
        )


def _name_bad_columns(frame: Any, error: Exception) -> None:
    kinds = frame.schema.items()
    if text := [name for name, kind in kinds if kind in (nw.String, nw.Categorical, nw.Enum)]:
        raise ValueError(
            f"X has text or categories in {listed(text)}; encode them with a ColumnTransformer "
            "or a formulaic formula."
        ) from error
    numeric = [name for name, kind in kinds if kind.is_numeric() or kind == nw.Boolean]
    columns = {name: frame.get_column(name).cast(nw.Float64).to_numpy() for name in numeric}
    if bad := [name for name, values in columns.items() if not np.isfinite(values).all()]:
        raise ValueError(
            f"X contains NaN, infinity or missing values in {listed(bad)}; drop those rows or "
            "fill them, as sklearn.impute.SimpleImputer does."
        ) from error


def read_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None or isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(rows, 1 if sample_weight is None else sample_weight)
    weight = check_array(sample_weight, ensure_2d=False, input_name="sample_weight").astype(float)
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weight.shape}; give one per row, ({rows},).")
    if (weight < 0).any():
        found = describe_first("sample_weight", weight, weight < 0)
        raise ValueError(f"{found}; a weight must not be negative.")
    if not weight.any():
        raise ValueError("every sample_weight is zero; at least one weight must be non-zero.")
    return weight


def read_link(link: Any) -> links.Link:
    return link if isinstance(link, links.Link) else _LINKS[choice("link", link, list(_LINKS))]


def binary_link(link: Any) -> str | None:
    """What `Classifier._why_binary` says of this link."""
    return None if link in ("logit", links.logit) else f"link={link!r}; leave link out"


def coef_and_intercept(model: regression.Logistic) -> tuple[np.ndarray, np.ndarray]:
    """A model's arrays in scikit-learn's shapes."""
    return np.array(model.coef.T, ndmin=2, order="C"), np.array(model.intercept, ndmin=1)


def read_key(random_state: Any) -> jax.Array:
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))


def choice(name: str, value: Any, options: Sequence[Any]) -> Any:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} is {value!r}; choose one of {listed(options)}.")
    return value


def number(
    name: str, value: Any, low: float, high: float = np.inf, *, above: bool = False
) -> float:
    """`value` if it lies from `low` to `high`, or strictly `above` `low`."""
    value_or_nan = float(value) if isinstance(value, numbers.Real) else np.nan
    if not low <= value_or_nan <= high or (above and value == low):
        bounds = f"above {low}" if above else f"of at least {low}"
        bounds += "" if high == np.inf else f" and at most {high}"
        raise ValueError(f"{name} is {value!r}; give a number {bounds}.")
    return value_or_nan


def count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} is {value!r}; give an integer of at least 1.")
    return min(int(value), np.iinfo(np.int32).max)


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
    """Warn of a failed fit, at the line that called the caller."""
    warnings.warn(message, ConvergenceWarning, stacklevel=3)


@contextlib.contextmanager
def rewording(terms: dict[str, str]) -> Iterator[None]:
    """Put an estimator's arguments in place of a function's, in an error that the function raises.

    Args:
        terms: The replacement for each regular expression.
    """
    try:
        yield
    except ValueError as error:
        message = str(error)
        for pattern, replacement in terms.items():
            message = re.sub(pattern, replacement, message)
        if message == str(error):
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
