"""Stored rows, and fitting a Gaussian to them by variational inference."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlogit._core.arrays import is_traced
from jlogit._core.control import select
from jlogit._data import Rows
from jlogit._gaussian import Belief, variational
from jlogit._gaussian.belief import num_features
from jlogit._gaussian.evidence import Evidence
from jlogit.online import _stream

# Rows are counted in int32.
MAX_CAPACITY = 2**31 - 1
# 1 GiB in float32. An update copies what is stored, and a refit needs several times as much.
MAX_STORED = 2**28


def most_rows(prior: Belief) -> int:
    """How many rows may be stored, each with its features, label, weight and offsets."""
    return MAX_STORED // (num_features(prior) + 2 + math.prod(prior.likelihood.score_shape))


def check_room(name: str, value: int, most: int, prior: Belief) -> None:
    if value > most:
        raise ValueError(
            f"{name}={value:,} on {num_features(prior):,} features is past the limit of 2**28 "
            f"stored numbers; give at most {most:,}, or use online.adf(), which keeps no rows."
        )


def buffer(prior: Belief, capacity: int) -> Rows:
    check_room("capacity", capacity, most_rows(prior), prior)
    return _stream.empty(prior, capacity)


def appended(stored: Rows, count: Array, row: Rows, is_learned: Array) -> tuple[Rows, Array]:
    """`stored` and its `count` with one more row, if that was learned and there is room."""
    capacity = len(stored.y)
    slot = jnp.where(is_learned, count, capacity)
    stored = stored.per_row(lambda old, new: old.at[slot].set(new, mode="drop"), row)
    return stored, count + (slot < capacity)


def first(rows: Rows, count: Array, most: int) -> Rows:
    """The first `count` rows, padded to the static length `most`."""
    rows = rows.per_row(lambda values: values[:most])
    return dataclasses.replace(rows, weight=jnp.where(jnp.arange(most) < count, rows.weight, 0))


def fit(
    prior: Belief, evidence: Evidence, guess: Belief, tol: Any, max_steps: Any
) -> tuple[Any, Array]:
    """The best guide in the coordinates of `prior`, at NaN if none, and whether it converged.

    Without `max_steps` it leaves out Newton's method, which is slow to compile and seldom needed.
    """
    maximise = variational.maximise if max_steps is None else variational.maximise_thoroughly
    guide, elbo, converged, _ = maximise(
        evidence,
        variational.guide_of(guess, prior),
        tol=tol,
        max_steps=jnp.int32(variational.NATURAL_STEPS) if max_steps is None else max_steps,
    )
    # A fit that overflows stays at its start, which is finite and knows nothing of the rows.
    loc = jnp.where(jnp.isfinite(elbo), guide.loc, jnp.nan)
    return dataclasses.replace(guide, loc=loc), converged


def if_sound(beliefs: Any, converged: Array, otherwise: Any) -> tuple[Any, Array]:
    """If a refit overflows, the belief survives and the failure is reported."""
    columns = (leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(beliefs))
    is_sound = jnp.isfinite(functools.reduce(jnp.add, columns).sum())
    return select(is_sound, beliefs, otherwise), converged & is_sound


def without_newton(learner: Any) -> Any:
    """A learner with `max_steps`, in a form that is the same wherever its refits converge."""
    limit = learner.max_steps
    is_ample = not is_traced(limit) and np.asarray(limit) >= variational.NATURAL_STEPS
    return dataclasses.replace(learner, max_steps=None) if is_ample else learner
