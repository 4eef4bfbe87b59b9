"""Correcting a logistic model when the classes' shares change and their densities do not.

A class's intercept is its log prior minus a term that depends on its density alone, so new priors
move the intercepts and nothing else.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit import _data
from jlogit._core import checks, control, devices
from jlogit._core.arrays import AnyArray, ArrayLike, float_dtype, is_traced, matmul, owned
from jlogit._core.records import record
from jlogit._core.status import (
    BAD_VALUE,
    Result,
    Status,
    has_failed,
    outcome,
    warn_unless_converged,
)
from jlogit._data import Rows, frames
from jlogit._matrix import MatrixLike, Sparse, placed, placed_times
from jlogit._solvers import implicit
from jlogit.expfam import _inputs, _padding, _precision
from jlogit.regression import Logistic, checked_model, narrowed

_MAX_STEPS = 100
# Each step aims at this share of the duality gap, and goes this much of the way to the boundary.
_CENTRING, _TO_BOUNDARY = 0.2, 0.95


@record
class PriorShift(Result):
    """The result of `fit_prior_shift`.

    Attributes:
        model: The model corrected for `class_priors`.
        class_priors: The estimated share of each class among the new rows.
        status: A `jlogit.Status` code.
        num_steps: Newton steps taken.
    """

    model: Logistic
    class_priors: Float[Array, " classes"]
    status: Int[Array, ""]
    num_steps: Int[Array, ""]

    def _explain(self, status: Status) -> str:
        return {
            Status.CONVERGED: f"converged in {int(self.num_steps)} steps.",
            Status.INVALID_INPUT: BAD_VALUE,
        }.get(status, "the class priors did not converge; raise smoothing.")


@_precision.precise("model")
def shift_priors(model: Logistic, old_priors: ArrayLike, new_priors: ArrayLike) -> Logistic:
    """`model` for a population in which the classes have other shares.

    Args:
        model: A binary or softmax model with the logit link.
        old_priors: Each class's share or count in the data that `model` was fitted to, such as
            ``np.bincount(y)``. A binary model has two, the negative class first.
        new_priors: Likewise, in the new population. A zero rules its class out.

    Examples:
        >>> import jlogit
        >>> model = shift_priors(Logistic(jnp.ones(1), jnp.zeros(())), [1, 1], [0.9, 0.1])
        >>> round(float(jlogit.predict_proba(model, [0.0])), 4)
        0.1
    """
    model = _inputs.logit_model("shift_priors", model)
    old = _checked_priors("old_priors", old_priors, model, allow_zero=False)
    new = _checked_priors("new_priors", new_priors, model, allow_zero=True)
    return frames.attached(_marked(_shifted(owned(model), old, new)), model.feature_names)


@_precision.precise("model", "x")
def fit_prior_shift(
    model: Logistic,
    x: MatrixLike,
    old_priors: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    smoothing: ArrayLike = 1.0,
) -> PriorShift:
    """Estimate the classes' shares among unlabelled rows, and correct `model` for them.

    The shares maximise the rows' likelihood, ``sum_i log sum_k new_k p(k | x_i) / old_k``, plus
    ``smoothing * sum_k old_k log new_k``. That is the point which EM approaches; Newton's method
    reaches it in a few steps. The estimate is only as good as `model` is calibrated.

    Args:
        model: A binary or softmax model with the logit link.
        x: Unlabelled rows from the new population, dense or sparse.
        old_priors: As in `shift_priors`.
        sample_weight: Non-negative; a weight of 2 counts a row twice. A row of weight 0 may hold
            anything.
        offset: Added to the scores, as in `jlogit.scores`.
        smoothing: How many rows the old shares count for. It is positive, so no class is ruled
            out, and shares that the rows cannot tell apart keep their old proportions.

    Warns:
        ConvergenceWarning: If the optimum was not reached. Under a trace, read ``status``.
    """
    model = _inputs.logit_model("fit_prior_shift", model)
    frames.agreed(model.feature_names, x, "the model")
    rows = _data.read(
        model.likelihood, x, None, sample_weight, offset, has_labels=False, converts=False
    )
    model = checked_model("model", model, rows.x.shape[1])
    dtype = _precision.dtype_of(rows.x, model.coef)
    old = _checked_priors("old_priors", old_priors, model, allow_zero=False)
    smoothing = checks.number("smoothing", smoothing, 0, above=True)
    size = _padding.of_rows(rows.x, rows, (model, old, smoothing), width=len(old)).rows
    moved, origin = placed(rows.x, dtype, centre=True, weight=rows.weight, rows=size)
    ready = dataclasses.replace(rows.padded(size) if size else rows, x=moved)
    result = _estimate(model, ready, origin, old, smoothing)
    if has_failed(result) and int(result.status) == Status.INVALID_INPUT:
        # An infinite offset or intercept only rules a class out.
        dataclasses.replace(rows, offset=None).raise_cause(model.likelihood, dtype)
        checks.finite("model.coef", model.coef, dtype)
        raise ValueError(
            f"a score is undefined: offset or model.intercept holds NaN or rules out every class, "
            f"or x @ coef overflows {dtype}."
        )
    warn_unless_converged(result)
    result = dataclasses.replace(result, model=_marked(result.model, rows))
    return frames.attached(result, model.feature_names)


def _marked(model: Logistic, rows: Rows | None = None) -> Logistic:
    """`model`, with its flag set if the caller gets float32 and that cannot hold it."""

    def is_needed() -> bool:
        if rows is None or isinstance(rows.x, jax.Array | Sparse):
            sizes = np.abs(np.asarray(model.intercept))
            return bool((sizes[sizes < np.inf] > _precision.LARGEST_SCORE).any())
        with jax.enable_x64(False):
            return narrowed(jax.device_get(model), rows.x, rows.weight, rows.offset).needs_float64

    return _precision.flagged_if(model, is_needed)


def _checked_priors(name: str, value: ArrayLike, model: Logistic, *, allow_zero: bool) -> AnyArray:
    priors, shape = checks.real(name, value), (model.likelihood.num_outcomes,)
    if priors.shape != shape:
        raise ValueError(
            f"{name} has shape {priors.shape}, expected {shape}; give each class's share or "
            "count, such as np.bincount(y), or [1 - p, p] for a binary model."
        )
    checks.non_negative(name, priors, float_dtype(model.coef))
    if not is_traced(priors):
        empty = np.flatnonzero(np.asarray(priors) == 0)
        if len(empty) == len(priors) or (len(empty) and not allow_zero):
            need = "at least one class" if allow_zero else "every class"
            raise ValueError(f"{name} is zero for class {empty[0]}; {need} needs a positive share.")
    return owned(priors)


def _shares(counts: Array, dtype: np.dtype) -> Array:
    counts = jnp.where(counts >= 0, counts, jnp.nan).astype(dtype)
    return counts / counts.sum()


@control.jit
def _shifted(model: Logistic, old: Array, new: Array) -> Logistic:
    dtype = float_dtype(model.coef)
    old, new = _shares(old, dtype), _shares(new, dtype)
    shift = jnp.where((old > 0).all(), jnp.log(new / old), jnp.nan)
    shift = (
        shift - shift.mean(where=new > 0) if model.likelihood.coef_shape else shift[1] - shift[0]
    )
    return dataclasses.replace(model, intercept=model.intercept + shift)


@control.jit
@devices.reduces_rows
def _estimate(
    model: Logistic, rows: Rows, origin: Array, old: Array, smoothing: Array
) -> PriorShift:
    likelihood, dtype = model.likelihood, origin.dtype
    coef, intercept = model.coef.astype(dtype), model.intercept.astype(dtype)
    rows = rows.with_tame_padding().encoded(likelihood, dtype)[0]
    linear = placed_times(rows.x, origin, coef, intercept) + rows.offset
    scores = likelihood.scores(linear, intercept)
    scores = jnp.where((rows.weight != 0) | jnp.isfinite(scores), scores, 0)
    probs, old = jnp.exp(likelihood.log_probs(scores)).T, _shares(old, dtype)
    weight, smoothing = _inputs.spoiled(rows.weight, rows.weight < 0), smoothing.astype(dtype)
    total = weight.sum() + smoothing
    problem = _PriorProblem(probs / old, weight / total, old, smoothing / total)

    priors, _, num_steps, converged = _interior_point(lax.stop_gradient(problem))
    value = lax.stop_gradient(problem.objective(priors))
    priors, _ = implicit.stationary(_conditions, _solve, problem, priors, value, converged)
    priors = _shares(priors, dtype)
    status = outcome(converged, ~jnp.isfinite(priors).all())
    return PriorShift(_shifted(model, old, priors), priors, status, num_steps)


@record
class _PriorProblem:
    """Maximise ``sum(weight * log(ratios @ p)) + sum(floor * log(p)) - sum(p)``, which is concave.

    The weights and the floor add up to one, and so does the optimum.
    """

    ratios: Float[Array, "rows classes"]
    weight: Float[Array, " rows"]
    old: Float[Array, " classes"]
    smoothing: Float[Array, ""]

    @property
    def floor(self) -> Array:
        return self.smoothing * self.old

    def objective(self, priors: Array) -> Array:
        likelihood = (self.weight * jnp.log(matmul(self.ratios, priors))).sum()
        return likelihood + (self.floor * jnp.log(priors) - priors).sum()

    def posterior(self, priors: Array) -> Float[Array, "rows classes"]:
        joint = self.ratios * priors
        return joint / joint.sum(-1, keepdims=True)

    def gradient(self, priors: Array, barrier: Array) -> Array:
        """In ``log(priors)``, with `barrier` in place of the floor."""
        residuals = self.weight[:, None] * (self.posterior(priors) - priors)
        return residuals.sum(0) + barrier - self.smoothing * priors

    def newton_step(self, priors: Array, gradient: Array, slack: Array) -> Array:
        """The relative step. At the optimum, `slack` is the floor."""
        posterior, weight = self.posterior(priors), self.weight[:, None]
        # The Hessian's rows add up to the expected shares. Taking those from a sum, and only the
        # covariance from a product, keeps the digits that a weak classifier needs.
        shares = (weight * posterior).sum(0)
        mean = shares / jnp.maximum(self.weight.sum(), jnp.finfo(shares.dtype).tiny)
        centred = posterior - mean
        hessian = matmul((weight * centred).T, centred) + jnp.outer(shares, mean) + jnp.diag(slack)
        scale = lax.stop_gradient(lax.rsqrt(jnp.diag(hessian)))
        return scale * jnp.linalg.solve(scale * hessian * scale[:, None], scale * gradient)


def _conditions(problem: _PriorProblem, priors: Array) -> tuple[Array, Array]:
    return problem.gradient(priors, problem.floor), problem.objective(priors)


def _solve(problem: _PriorProblem, priors: Array, gradient: Array, _: Array) -> Array:
    return -priors * problem.newton_step(priors, gradient, problem.floor)


class _Shares(NamedTuple):
    priors: Array
    dual: Array
    num_steps: Array
    converged: Array


def _interior_point(problem: _PriorProblem) -> _Shares:
    """A primal-dual interior-point method, whose barrier falls to the floor."""
    eps = jnp.finfo(problem.old.dtype).eps

    def advance(state: _Shares) -> _Shares:
        priors, slack = state.priors, state.priors * state.dual
        level = jnp.maximum(problem.smoothing, _CENTRING * slack.sum())
        gradient = problem.gradient(priors, level * problem.old)
        step = problem.newton_step(priors, gradient, slack)
        dual_step = level * problem.old / slack - 1 - step
        size = _TO_BOUNDARY / jnp.maximum(_TO_BOUNDARY, -jnp.minimum(step, dual_step).min())
        is_settled = (jnp.abs(step) < jnp.sqrt(eps)) | (jnp.abs(gradient) < 4 * eps * priors)
        return _Shares(
            priors=priors * (1 + size * step),
            dual=state.dual * (1 + size * dual_step),
            num_steps=state.num_steps + 1,
            converged=(level == problem.smoothing) & is_settled.all(),
        )

    def is_running(state: _Shares) -> Array:
        return ~state.converged & (state.num_steps < _MAX_STEPS) & jnp.isfinite(state.priors).all()

    start = _Shares(problem.old, jnp.ones_like(problem.old), jnp.int32(0), jnp.bool_(False))
    return control.while_loop(is_running, advance, start)
