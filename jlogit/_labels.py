"""Label conventions. A bad label becomes NaN or -1 on the device and a message on the host."""

import operator

import jax.numpy as jnp
import numpy as np
from jax import Array

from jlogit._core.arrays import AnyArray, describe_first

FOR_COUNTS = (
    "pass the proportions, successes / trials, as y, and weight each row by its trials "
    "(a fit's sample_weight)"
)


def proportions(y: AnyArray, dtype: np.dtype, weight: AnyArray | None = None) -> Array:
    """Binary labels as the share of positives, with NaN for a bad one.

    -1 means negative only if no other way of writing a negative appears. Rows of weight zero
    have no say in that, so padding may use either coding.
    """
    labels = jnp.asarray(y, dtype)
    counted = True if weight is None else weight != 0
    is_signed = ~jnp.any((labels >= 0) & (labels < 1) & counted)
    negative = (labels == -1) & (is_signed | jnp.logical_not(counted))
    return jnp.where(negative, 0, jnp.where((labels >= 0) & (labels <= 1), labels, jnp.nan))


def class_indices(y: AnyArray, num_classes: int) -> Array:
    """Class labels as int32, with -1 for a bad one."""
    index = jnp.asarray(y).astype(jnp.int32)
    return jnp.where((index == y) & (index >= 0) & (index < num_classes), index, -1)


def check_labels(y: AnyArray, num_classes: int | None, weight: AnyArray | None = None) -> None:
    """Raise if a concrete label is bad."""
    labels = np.asarray(y)
    if num_classes is not None:
        bad = ~np.isin(labels, np.arange(num_classes))
        remedy = f"with {num_classes} classes, labels are the integers 0 to {num_classes - 1}."
    else:
        bad = ~((labels >= 0) & (labels <= 1) | (labels == -1))
        remedy = (
            "binary labels are bool, 0/1, -1/+1 or proportions. Recode two classes as 0/1; more "
            f"need a softmax model, made with num_classes. For counts, {FOR_COUNTS}."
        )
        if not bad.any():
            bad = np.isnan(proportions(y, np.dtype(np.float32), weight))
            remedy = "y mixes -1 with 0 or proportions. Use 0/1 or -1/+1 throughout."
    if bad.any():
        raise ValueError(f"bad label: {describe_first('y', labels, bad)}; {remedy}")


def checked_num_classes(num_classes: int | None) -> int | None:
    if num_classes is None:
        return None
    try:
        count = operator.index(num_classes)
    except TypeError:
        count = 0
    if count < 2:
        raise ValueError(
            f"num_classes is {num_classes!r}; give a static integer of at least 2, or None for a "
            "binary model."
        )
    return count
