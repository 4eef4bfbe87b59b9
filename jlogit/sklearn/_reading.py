"""A caller's tables, labels and weights, where scikit-learn's own checks do not suffice."""

import numbers
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Bool
from scipy import sparse
from sklearn.utils import _safe_indexing, check_array, indexable

from jlogit._core import checks
from jlogit._data import frames
from jlogit.likelihoods import Bernoulli

Ignored = Bool[np.ndarray, " rows"] | None

_LARGEST = float(np.finfo(np.float32).max) ** 0.5

FOR_COUNTS = (
    "For successes and failures, give each row twice, labelled 1 and 0, with those counts as "
    f"sample_weight; or call jlogit.fit and {Bernoulli.FOR_COUNTS}."
)


def weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None or isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(rows, 1 if sample_weight is None else sample_weight)
    weight = check_array(sample_weight, ensure_2d=False, input_name="sample_weight").astype(float)
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weight.shape}; give one per row, ({rows},).")
    checks.non_negative("sample_weight", weight, weight.dtype)
    if not weight.any():
        raise ValueError("every sample_weight is zero; at least one weight must be non-zero.")
    return weight


def ignored(sample_weight: Any, y: Any) -> Ignored:
    """The rows of weight 0. None if there are none, or if the weights are going to be refused."""
    if sample_weight is None:
        return None
    is_zero = np.asarray(sample_weight) == 0
    fits = np.ndim(is_zero) == 1 and is_zero.shape == np.asarray(y).shape[:1]
    return is_zero if fits and is_zero.any() and not is_zero.all() else None


def counted(X: Any, y: Any, params: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The arguments of a score without the rows whose "sample_weight" is 0."""
    if (is_ignored := ignored(params.get("sample_weight"), y)) is None:
        return X, y, params
    rows = np.flatnonzero(~is_ignored)
    X, y = (_safe_indexing(part, rows) for part in indexable(X, y))
    return X, y, of_rows(params, rows, len(is_ignored))


def of_rows(params: dict[str, Any], rows: np.ndarray, count: int) -> dict[str, Any]:
    """A scorer's arguments, with those that have one of `count` entries per row cut to `rows`."""

    def is_per_row(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return len(value) == count
        return getattr(value, "shape", ())[:1] == (count,)

    return {
        name: _safe_indexing(value, rows) if is_per_row(value) else value
        for name, value in params.items()
    }


def labels(y: Any, is_ignored: Ignored = None) -> Any:
    """`y` as scikit-learn can check it. In an ignored row, what cannot be a class is replaced."""
    if is_ignored is not None and (values := np.asarray(y).ravel()).shape == is_ignored.shape:
        stand_in = is_ignored.argmin()
        if (is_void := is_ignored & _is_no_class(values, values[stand_in])).any():
            y = _safe_indexing(y, np.where(is_void, stand_in, np.arange(len(values))))
    # scikit-learn would turn a nullable column of booleans or integers into floats.
    series = nw.from_native(y, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return y
    if series.null_count():
        raise ValueError(f"y contains NaN or missing labels in {series.null_count()} rows.")
    values = series.to_numpy()
    are_numbers = values.dtype.kind == "O" and len(values) and _is_number(values[0])
    return np.array(values.tolist()) if are_numbers else values


def _is_no_class(values: np.ndarray, label: Any) -> np.ndarray:
    """Which values are missing, fractions, or of another type than `label`."""
    if values.dtype.kind == "f":
        return ~np.isfinite(values) | (values != values.round())
    if values.dtype.kind != "O":
        return np.zeros(len(values), bool)
    if _is_number(label):
        return np.array([not (_is_number(value) and value % 1 == 0) for value in values])
    return np.array([not isinstance(value, str) for value in values])


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_)


def tamed(x: Any, is_ignored: np.ndarray) -> Any:
    """`x` with zeros for the entries of ignored rows that would spoil a sum. It is not modified."""
    if sparse.issparse(x):
        return type(x)(
            (tamed(x.data, np.repeat(is_ignored, np.diff(x.indptr))), x.indices, x.indptr), x.shape
        )
    rows = x[is_ignored]
    if rows.min(initial=0) > -_LARGEST and rows.max(initial=0) < _LARGEST:
        return x
    x = x.copy()
    x[is_ignored] = np.where(np.abs(rows) < _LARGEST, rows, 0)
    return x


def fingerprint(x: Any) -> bytes:
    """A fixed random combination of the rows, which tells whether they have changed."""
    shares = np.random.default_rng(0).random(x.shape[0], np.float32).astype(x.dtype)
    # BLAS would add in an order that depends on the number of threads.
    return (shares @ x if sparse.issparse(x) else np.einsum("i,ij->j", shares, x)).tobytes()


def refuse_dates(frame: Any) -> None:
    # Polars would hand them over as counts of a unit that may differ in the next frame.
    if dates := [name for name, kind in frame.schema.items() if kind.is_temporal()]:
        raise ValueError(
            f"X has dates or times in the {frames.listed(dates)}; convert them to numbers, such "
            "as days."
        )


def name_bad_columns(frame: Any, is_ignored: Ignored, error: Exception) -> None:
    """Raise for the columns that are behind scikit-learn's `error`, if any are."""
    text, numeric = [], {}
    for name, kind in frame.schema.items():
        column = frame.get_column(name)
        if kind.is_numeric() or kind == nw.Boolean:
            numeric[name] = column.cast(nw.Float64).to_numpy()
        elif kind in (nw.String, nw.Categorical, nw.Enum):
            values = column.to_numpy()
            if values.dtype.kind in "biuf":
                numeric[name] = values
            else:
                text.append(name)
    if text:
        raise ValueError(
            f"X has text or categories in the {frames.listed(text)}; encode them with a "
            "ColumnTransformer or a formulaic formula."
        ) from error
    rows = slice(None) if is_ignored is None or len(is_ignored) != len(frame) else ~is_ignored
    if bad := [name for name, values in numeric.items() if not np.isfinite(values[rows]).all()]:
        raise ValueError(
            f"X contains NaN, infinity or missing values in the {frames.listed(bad)}; drop those "
            "rows or fill them, as sklearn.impute.SimpleImputer does."
        ) from error
