"""Checks of the regression calls' arguments: shapes always, values when they are concrete."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jlogit import _labels, links
from jlogit._core import devices
from jlogit._core.arrays import AnyArray, as_array, as_indices, describe_first, is_traced
from jlogit._matrix import Matrix, Sparse, as_sparse, is_sparse
from jlogit.regression._model import Logistic, class_shape

NEEDS_TWO_CLASSES = (
    "a fit with an intercept needs at least two. For differences within matched pairs, pass "
    "fit_intercept=False."
)


def matrix(x: Any) -> Matrix:
    """`x` as a dense or sparse matrix of rows."""
    return as_sparse(x) if is_sparse(x) else table(x)


def table(x: Any) -> AnyArray:
    """`x` as a dense matrix of rows."""
    x = _dense(x)
    if x.ndim != 2:
        raise ValueError(
            f"x has shape {x.shape}; expected (rows, features). For one feature pass x[:, None], "
            "and for a batch of data sets use vmap."
        )
    return x


def rows(x: Any) -> AnyArray:
    """`x` as one row or any array of rows."""
    x = _dense(x)
    if x.ndim == 0:
        raise ValueError("x is a scalar; expected (rows, features) or one row, (features,).")
    return x


def _dense(x: Any) -> AnyArray:
    if is_sparse(x):
        raise ValueError(
            "x is sparse, and this call takes dense rows; pass a dense array, such as a SciPy "
            "matrix's toarray()."
        )
    return as_array("x", x)


def labels(y: Any, rows: tuple[int, ...]) -> AnyArray:
    y = as_indices("y", y)
    if y.shape != rows:
        remedy = "give one label per row of x"
        if y.shape == (*rows, 1):
            remedy = "use y.ravel()"
        elif y.shape == (*rows, 2):
            remedy += f". For successes and failures, {_labels.FOR_COUNTS}; if one-hot, y[:, 1]"
        elif y.ndim == len(rows) + 1 and y.shape[:-1] == rows:
            remedy += ". If y is one-hot, use y.argmax(-1)"
        raise ValueError(f"y has shape {y.shape}, expected {rows}; {remedy}.")
    return y


def weights(sample_weight: Any, rows: tuple[int, ...]) -> AnyArray | None:
    if sample_weight is None:
        return None
    weight = real("sample_weight", sample_weight)
    if weight.shape != rows:
        raise ValueError(
            f"sample_weight has shape {weight.shape}, expected {rows}; give one weight per row."
        )
    return weight


def offsets(offset: Any, rows: tuple[int, ...], num_classes: int | None) -> AnyArray | None:
    if offset is None:
        return None
    offset = real("offset", offset)
    shape = (*rows, *class_shape(num_classes))
    if offset.shape not in (shape, ()):
        raise ValueError(
            f"offset has shape {offset.shape}, expected {shape}; give one offset per score."
        )
    return offset


def penalty(name: str, value: Any, num_features: int) -> AnyArray:
    value = real(name, value)
    if value.shape not in ((), (num_features,)):
        raise ValueError(
            f"{name} has shape {value.shape}; give one number or one per feature, "
            f"({num_features},)."
        )
    return value


def real(name: str, value: Any) -> AnyArray:
    # One host dtype, so that l2=1 and l2=1.0 share a compilation and large counts do not wrap.
    array = as_array(name, value)
    return array.astype(np.float64, copy=False) if isinstance(array, np.ndarray) else array


def link(value: Any, num_classes: int | None) -> links.Link:
    if not isinstance(value, links.Link):
        raise ValueError(f"link is {value!r}; pass one from jlogit.links, such as links.probit.")
    if num_classes is not None and value is not links.logit:
        raise ValueError(f"the {value.name} link is for binary models; leave out num_classes.")
    return value


def model(name: str, value: Any, num_features: int) -> Logistic:
    """`value` as one model of arrays that fits rows of `num_features`."""
    if not isinstance(value, Logistic):
        raise ValueError(
            f"{name} is a {type(value).__name__}, not a Logistic; from a fit, pass fit.model."
        )
    link(value.link, value.num_classes)
    coef, intercept = as_array("coef", value.coef), as_array("intercept", value.intercept)
    classes = class_shape(value.num_classes)
    if coef.ndim != 1 + len(classes) or coef.shape[1:] != classes or intercept.shape != classes:
        raise ValueError(
            f"{name} has coef {coef.shape} and intercept {intercept.shape}, expected "
            f"{(num_features, *classes)} and {classes}; for a stack of models use vmap."
        )
    if len(coef) != num_features:
        raise ValueError(f"x has {num_features} features but {name} has {len(coef)}.")
    return dataclasses.replace(value, coef=coef, intercept=intercept)


def init(value: Any, num_features: int, num_classes: int | None) -> Logistic:
    """`value` as a model from which a fit of that shape can start."""
    start = model("init", value, num_features)
    if start.num_classes != num_classes:
        raise ValueError(f"init has num_classes={start.num_classes} but the fit has {num_classes}.")
    return start


def stopping(tol: Any, max_steps: Any, default_steps: int) -> tuple[AnyArray | None, AnyArray]:
    """A solver's options as arrays, so that changing them does not compile again."""
    tolerance = None if tol is None else real("tol", tol)
    if tolerance is not None and (tolerance.shape or not (is_traced(tolerance) or tolerance >= 0)):
        raise ValueError(f"tol is {tol}; give one number that is not negative.")
    limit = as_indices("max_steps", default_steps if max_steps is None else max_steps)
    if limit.shape or not (is_traced(limit) or limit >= 1):
        raise ValueError(f"max_steps is {max_steps}; give an integer of at least 1.")
    return tolerance, limit


def check_finite(name: str, values: AnyArray | None, dtype: np.dtype) -> None:
    if values is None or is_traced(values):
        return
    host = np.asarray(values)
    bad = ~(np.abs(host) <= jnp.finfo(dtype).max)
    if bad.any():
        raise ValueError(
            f"{describe_first(name, host, bad)}; {name} must be finite in {dtype}, without NaN or "
            "inf. Drop or replace such values."
        )


def check_non_negative(name: str, values: AnyArray | None, dtype: np.dtype) -> None:
    check_finite(name, values, dtype)
    if values is not None and not is_traced(values) and (np.asarray(values) < 0).any():
        found = describe_first(name, values, np.asarray(values) < 0)
        raise ValueError(f"{found}; {name} must not be negative.")


def check_rows(
    x: Matrix,
    y: AnyArray | None,
    weight: AnyArray | None,
    num_classes: int | None,
    dtype: np.dtype,
) -> None:
    """Raise for the first bad value in concrete data."""
    devices.require_local((x, y, weight))
    if not isinstance(x, Sparse):
        check_finite("x", x, dtype)
    check_non_negative("sample_weight", weight, dtype)
    if y is not None:
        _labels.check_labels(y, num_classes, weight)
