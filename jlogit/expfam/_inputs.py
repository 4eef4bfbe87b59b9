"""Checks of the arguments: shapes always, values when they are concrete and a flag is set."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jlogit import _data, likelihoods, links
from jlogit._core import buckets, checks, control
from jlogit._core.arrays import AnyArray, ArrayLike, first_index, is_traced, owned
from jlogit._data import frames
from jlogit._matrix import Matrix, Sparse, as_sparse, is_sparse, placed, to_scipy
from jlogit.expfam import _precision
from jlogit.expfam._family import MAX_PARAMS, Family, Regularisation
from jlogit.expfam._joint import Joint, Member, as_joint, class_count
from jlogit.expfam._special import safe_log
from jlogit.regression import Logistic, checked_model, refuse_rounding

T = TypeVar("T")

# How far from 1 a sum of probabilities may be; half precision stays within it.
_SUM_TOLERANCE = 5e-3
# Four gigabytes of float32, and drawing takes a few times as much.
_MAX_DRAWN = 2**30
_MAX_SHARES = 2**32
# A block of rows has a score for each class, which takes two gigabytes at this many.
_MAX_CLASSES = 2**20


def family(value: Any, columns: int, count: int) -> Family:
    if not isinstance(value, Family):
        raise ValueError(
            f"family is {value!r}; pass an instance, such as expfam.Gaussian() or expfam.Poisson()."
        )
    if columns == 0:
        raise ValueError("x has no columns, so there is nothing to model.")
    value._check(columns, count)
    if columns * count > MAX_PARAMS:
        raise ValueError(
            f"{count:,} classes x {columns:,} columns are past the limit of 2**31; use fewer "
            "classes, or hash the columns into fewer."
        )
    if count > _MAX_CLASSES:
        raise ValueError(
            f"{count:,} classes are past the limit of {_MAX_CLASSES:,}; use fewer classes, "
            "numbered from 0 without gaps."
        )
    return value


def joint(value: Any, *, or_member: bool = False) -> Joint:
    """`value` as one joint, with its family `_padded`."""
    if isinstance(value, Joint | Member):
        if value.needs_float64 and jax.tree.leaves(value.params)[0].dtype != np.float64:
            refuse_rounding("the model")
        value = dataclasses.replace(value, family=value.family._padded())
    if or_member and isinstance(value, Member):
        return frames.attached(as_joint(value), value.feature_names)
    if not isinstance(value, Joint):
        expected = "a Joint or a Member" if or_member else "a Joint"
        raise ValueError(
            f"expected {expected}, got a {type(value).__name__}; from an EM fit, pass its model."
        )
    if np.shape(value.log_weights) != (class_count(value.num_classes),):
        raise ValueError(
            f"log_weights has shape {np.shape(value.log_weights)}, expected "
            f"({class_count(value.num_classes)},); for a stack of joints use vmap."
        )
    return value


def logit_model(call: str, value: Any) -> Logistic:
    """`value` as one model whose scores are log-odds, which is all that Bayes' rule gives."""
    shape = np.shape(value.coef) if isinstance(value, Logistic) else ()
    model = checked_model("model", value, shape[0] if shape else 0)
    likelihoods.require(model.likelihood, call, likelihoods.Bernoulli, likelihoods.Categorical)
    if model.link is not links.logit:
        raise ValueError(
            f"{call} needs scores that are log-odds, and a {model.link.name} model's are not; fit "
            "it with the logit link."
        )
    return model


def rows(family: Any, x: Any, weight: ArrayLike | None = None, *, any_rank: bool = False) -> Matrix:
    """`_data.matrix`, if `family` takes such rows."""
    if is_sparse(x) and isinstance(family, Family) and not family._takes_sparse:
        raise ValueError(
            f"x is sparse, which Bernoulli, Multinomial and Poisson take but "
            f"{type(family).__name__} does not; convert it with toarray()."
        )
    return _data.matrix(x, weight, any_rank=any_rank, converts=False)


def rows_for(model: Joint, x: Any, weight: ArrayLike | None = None) -> Matrix:
    """Any array of rows that has the columns of `model`."""
    frames.agreed(model.feature_names, x, "the model")
    x = rows(model.family, x, weight, any_rank=True)
    if x.shape[-1] != model.num_columns:
        remedy = "; for one column pass x[..., None]" if model.num_columns == 1 else ""
        raise ValueError(
            f"x has {x.shape[-1]} columns but the model has {model.num_columns}{remedy}."
        )
    return x


def common_names(what: str, *known: frames.Names) -> frames.Names:
    """The names that some of `known` have, if all those agree."""
    first, *others = dict.fromkeys(filter(None, known)) or [None]
    if first and others:
        raise ValueError(
            f"{what} differ in their feature_names: the {frames.listed(list(first))} against the "
            f"{frames.listed(list(others[0] or ()))}. Give them the same columns, in one order."
        )
    return first


def width(family: Family, x: Matrix, count: int) -> int:
    """The numbers that a row takes under `count` members."""
    return count if is_sparse(x) else family._width(x.shape[-1], count)


def place(
    family: Family,
    x: Matrix,
    dtype: np.dtype,
    rows: int | None,
    *,
    counted: Any = None,
    fitted: bool = False,
) -> tuple[Any, AnyArray]:
    """`x` less a shift and padded to `rows`, ready for a jitted call, and that shift.

    The shift spares Gaussian columns far from zero the rounding of a cast. A `fitted` family
    knows where they lie.
    """
    columns = x.shape[-1]
    if fitted and isinstance(x, np.ndarray) and not np.can_cast(x.dtype, dtype):
        origin = None if is_traced(family) else np.asarray(family._origin(columns), dtype)
        if origin is not None and origin.any():
            return placed(shifted(x, origin), dtype, centre=False, rows=rows)[0], origin
    movable = family._movable(columns)
    moved, shift = placed(x, dtype, centre=bool(movable.any()), weight=counted, rows=rows)
    if shift[~movable].any():
        moved = moved + np.where(movable, 0, shift)
    return moved, np.where(movable, shift, 0)


@control.default_promotion
def shifted(x: AnyArray, origin: AnyArray) -> AnyArray:
    """``x - origin`` in the origin's dtype. Host data is rounded only after the subtraction."""
    if not buckets.may_pad(x) or is_traced(origin):
        return jnp.asarray(x, origin.dtype) - origin
    # An overflow becomes inf, which the caller reports with its position.
    with np.errstate(over="ignore", invalid="ignore"):
        moved = np.empty(x.shape, origin.dtype)
        return np.subtract(x, np.asarray(origin, np.float64), moved, casting="unsafe")


def sanitised(family: Family, x: Any, dtype: np.dtype) -> tuple[Any, Array]:
    """Traced rows with a harmless one in place of each outside the support, and the good ones."""
    if isinstance(x, Sparse):
        x = cast(x, dtype)
        return x, family._is_possible(x)
    x = x.astype(dtype)
    is_possible = family._is_possible(x)
    filler = jnp.where(is_possible.any(), x[is_possible.argmax()], 1)
    return jnp.where(is_possible[:, None], x, lax.stop_gradient(filler)), is_possible


def cast(tree: T, dtype: np.dtype) -> T:
    """`tree` with its floats in `dtype`."""

    def one(leaf: Any) -> Any:
        return (
            jnp.asarray(leaf, dtype)
            if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            else leaf
        )

    return jax.tree.map(one, tree)


def spoiled(tree: T, is_bad: Array) -> T:
    return jax.tree.map(lambda leaf: jnp.where(is_bad, jnp.nan, leaf), tree)


def regularisation(
    family: Family, columns: int, smoothing: Any, shrinkage: Any, ridge: Any, *, is_em: bool = False
) -> Regularisation:
    options: dict[str, Any] = {
        "smoothing": checks.number("smoothing", smoothing, 0),
        "shrinkage": checks.number("shrinkage", shrinkage, 0),
        "ridge": checks.per_feature("ridge", ridge, columns),
    }
    for name, value in options.items():
        if is_traced(value):
            continue
        checks.non_negative(name, value, np.dtype(np.float32))
        if name == "shrinkage" and value > 1:
            raise ValueError(f"shrinkage is {value}; it lies between 0 and 1.")
        if name not in family._options and np.any(value):
            usable = (option for option in family._options if not is_em or option != "shrinkage")
            takes = " and ".join(dict.fromkeys(usable)) or "no regularisation"
            raise ValueError(
                f"{name} has no effect on {type(family).__name__}, which takes {takes}."
            )
    return Regularisation(**options, is_widened=_precision.is_widened())


def prepared(
    options: Regularisation, columns: int, dtype: np.dtype
) -> tuple[Regularisation, Array]:
    """Traced options in `dtype`, and whether any is out of range."""
    smoothing, shrinkage, ridge = (jnp.asarray(v, dtype) for v in jax.tree.leaves(options))
    is_good = (smoothing >= 0) & (shrinkage >= 0) & (shrinkage <= 1) & (ridge >= 0).all()
    ridge = jnp.broadcast_to(ridge, columns)
    return Regularisation(smoothing, shrinkage, ridge, options.is_widened), ~is_good


def logarithms(values: AnyArray, dtype: np.dtype) -> Array:
    """In `dtype`. Host values are cast afterwards, as a probability of 1e-50 is not a zero."""
    if not buckets.may_pad(values):
        return safe_log(jnp.asarray(values, dtype))
    with np.errstate(divide="ignore"):
        return jax.device_put(np.log(np.asarray(values, np.float64)).astype(dtype))


def log_probabilities(values: Array) -> Array:
    """The logarithms, with NaN along each last axis that is not a distribution."""
    is_good = (values >= 0).all(-1) & (jnp.abs(values.sum(-1) - 1) <= _SUM_TOLERANCE)
    return spoiled(safe_log(values), ~is_good[..., None])


def check_probabilities(name: str, values: AnyArray) -> None:
    if is_traced(values):
        return
    checks.non_negative(name, values, np.dtype(np.float32))
    sums = np.asarray(values, np.float64).sum(-1)
    is_bad = np.abs(sums - 1) > _SUM_TOLERANCE
    if is_bad.any():
        index = first_index(is_bad)
        raise ValueError(f"{name}{list(index) if index else ''} sums to {sums[index]:g}, not to 1.")


def checked_priors(value: Any, count: int) -> AnyArray | None:
    if value is None:
        return None
    value = checks.real("priors", value)
    if value.shape != (count,):
        raise ValueError(f"priors has shape {value.shape}; give one per class, ({count},).")
    check_probabilities("priors", value)
    return owned(value)


def check_draws(numbers: int) -> None:
    if numbers > _MAX_DRAWN:
        raise ValueError(
            f"the sample would take {numbers:,} numbers, past the limit of {_MAX_DRAWN:,}; draw "
            "smaller samples in a loop."
        )


def check_shares(rows: int, count: int, name: str) -> None:
    """Refuse a table of each row's share in each class that no device would hold."""
    if rows * count > _MAX_SHARES:
        raise ValueError(
            f"{rows:,} rows x {count:,} classes are past the limit of {_MAX_SHARES:,}; lower "
            f"{name}, or pass fewer rows."
        )


def check_support(family: Family, x: Matrix, dtype: np.dtype, counted: Any = None) -> None:
    """Raise for the first entry of a counted row that the family rules out."""
    counted = np.broadcast_to(True if counted is None else np.asarray(counted) != 0, x.shape[:-1])
    if is_sparse(x):
        entries = to_scipy(x).tocoo()
        is_bad = ~np.asarray(family.in_support(entries.data)) & counted[entries.row]
        found = [
            ((entries.row[i], entries.col[i]), entries.data[i]) for i in np.flatnonzero(is_bad)[:1]
        ]
        values: Any = as_sparse(x)
    else:
        with np.errstate(over="ignore"):
            values = jnp.asarray(np.asarray(x).astype(dtype))
        is_bad = ~np.asarray(family.in_support(values)) & counted[..., None]
        found = [(index, np.asarray(x)[tuple(index)]) for index in np.argwhere(is_bad)[:1]]
        values = values.reshape(-1, x.shape[-1])
    for index, value in found:
        column = int(index[-1])
        raise ValueError(
            f"x{list(map(int, index))} is {value}, outside the support of column {column}: "
            f"{family._support(column)}."
        )
    is_bad = ~np.asarray(family._is_possible(values)).reshape(counted.shape) & counted
    if is_bad.any():
        raise ValueError(
            f"x{list(first_index(is_bad))} is outside the support: its counts do not sum to the "
            "Multinomial's total."
        )
