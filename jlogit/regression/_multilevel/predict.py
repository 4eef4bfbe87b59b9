"""Scores and probabilities of a multilevel model, for groups that its fit saw and for new ones."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float

from jlogit._core import checks, dispatch
from jlogit._core.arrays import ArrayLike, is_traced, matmul, root_of
from jlogit._core.backend import is_host, xp
from jlogit._matrix import MatrixLike
from jlogit.likelihoods import Likelihood
from jlogit.regression._model import refuse_rounding
from jlogit.regression._multilevel import terms as reading
from jlogit.regression._multilevel.model import Multilevel
from jlogit.regression._multilevel.terms import GroupTerm
from jlogit.regression._predict import scores

# NumPy integrates rows in blocks of this many, whose nodes stay in cache.
_HOST_ROWS = 1024


def multilevel_scores(
    model: Multilevel,
    x: MatrixLike,
    terms: GroupTerm | Sequence[GroupTerm] | None = None,
    *,
    offset: ArrayLike | None = None,
) -> tuple[Float[Array, " *rows"], Float[Array, " *rows"]]:
    """Each row's score with its known groups' effects, and the spread that its new groups add.

    The arguments are those of `predict_multilevel`.
    """
    if not isinstance(model, Multilevel):
        raise ValueError(f"model is a {type(model).__name__}; from fit_multilevel, pass fit.model.")
    fixed, parts = scores(model.fixed, x, offset=offset), []
    for k, (effects, term) in enumerate(zip(model.terms, model.locate(terms), strict=True)):
        z = reading.columns(term, f"terms[{k}].slopes", fixed.shape)
        checks.finite(f"terms[{k}].slopes", term.slopes, fixed.dtype)
        groups = np.full(fixed.shape, -1) if term.groups is None else term.groups
        if groups.shape != fixed.shape or z.shape[-1] != len(effects.column_names):
            raise ValueError(
                f"terms[{k}] has labels of shape {groups.shape} and {z.shape[-1]} columns; give a "
                f"label for each row, {fixed.shape}, and the columns {effects.column_names}."
            )
        parts.append((effects.estimate, effects.root, groups, z))
    if not is_traced(fixed, parts):
        return dispatch.to_jax(dispatch.in_numpy(_with_effects, fixed, parts), fixed.dtype)
    if model.fixed.needs_float64 and fixed.dtype != np.float64:
        refuse_rounding("the model")
    return _with_effects(fixed, parts)


def _with_effects(mean: Array, parts: list[tuple[Array, ...]]) -> tuple[Array, Array]:
    variance = xp.zeros_like(mean)
    for estimate, root, groups, columns in parts:
        estimate, root, z = (xp.asarray(array, mean.dtype) for array in (estimate, root, columns))
        is_seen = (groups >= 0) & (groups < len(estimate))
        own = xp.where(is_seen[..., None], estimate[xp.where(is_seen, groups, 0)], 0)
        mean = xp.where(xp.isfinite(z).all(-1), mean + (own * z).sum(-1), np.nan)
        variance = variance + xp.where(is_seen, 0, (matmul(z, root) ** 2).sum(-1))
    return mean, root_of(variance)


def predict_multilevel(
    model: Multilevel,
    x: MatrixLike,
    terms: GroupTerm | Sequence[GroupTerm] | None = None,
    *,
    offset: ArrayLike | None = None,
    unseen: str = "average",
) -> Float[Array, " *rows"]:
    """The positive class's probability. It works under `jit`, `vmap` and `grad`.

    A group that the fit saw has its estimated effects. Any other label, or a missing one, is a new
    group.

    Args:
        terms: Those of the fit, for these rows. Integer labels may be traced; take others through
            `Multilevel.locate` first. None makes every group new, if no term has slopes.
        unseen: "average" integrates the probability over a new group's effects. "zero" gives that
            of a typical group, as lme4 does. Static.
    """
    checks.choice("unseen", unseen, ("average", "zero"))
    mean, sd = multilevel_scores(model, x, terms, offset=offset)
    probability = partial(_probability, model.fixed.likelihood, unseen == "average")
    if is_traced(mean, sd):
        return probability(mean, sd)
    return dispatch.to_jax(dispatch.in_numpy(probability, mean, sd), mean.dtype)


def _probability(likelihood: Likelihood, averages: bool, mean: Array, sd: Array) -> Array:
    typical = likelihood.link.inverse(mean)
    if not averages:
        return typical
    is_spread = (sd > 0) & xp.isfinite(mean)
    if not is_host():
        each = jax.vmap(likelihood.log_predictive, out_axes=1)
        logs = each(xp.where(is_spread, mean, 0).ravel(), sd.ravel())[1]
        return xp.where(is_spread, xp.exp(logs).reshape(mean.shape), typical)
    result, rows = np.array(typical), np.flatnonzero(is_spread)
    for first in range(0, len(rows), _HOST_ROWS):
        part = rows[first : first + _HOST_ROWS]
        np.put(result, part, np.exp(likelihood.log_predictive(mean.take(part), sd.take(part))[1]))
    return xp.asarray(result)
