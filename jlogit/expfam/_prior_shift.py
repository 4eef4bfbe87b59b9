"""Correcting a logistic model when the classes' shares change and their densities do not.

A class's intercept is its log prior minus a term that depends on its density alone, so new priors
move the intercepts and nothing else.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jlogit import _data, links, regression
from jlogit._core import checks, control
from jlogit._core.arrays import AnyArray, ArrayLike, as_array, float_dtype, is_traced, matmul
from jlogit._core.records import record
from jlogit._core.status import BAD_VALUE, Result, Status, outcome, warn_unless_converged
from jlogit._matrix import MatrixLike
from jlogit.regression import Logistic, checked_model

_MAX_STEPS = 100

_State = tuple[Array, Array, Array, Array]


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


def shift_priors(model: Logistic, old_priors: ArrayLike, new_priors: ArrayLike) -> Logistic:
    """`model` for a population in which the classes have other shares.

    Args:
        model: A binary or softmax model with the logit link.
        old_priors: Each class's share or count in the data that `model` was fitted to, such as
            ``np.bincount(y)``. A binary model has two, the negative class first.
        new_priors: Likewise, in the new population. A zero rules its class out.

    Examples:
        >>> model = shift_priors(Logistic(jnp.ones(1), jnp.zeros(())), [1, 1], [0.9, 0.1])
        >>> round(float(regression.predict_proba(model, [0.0])), 4)
        0.1
    """
    model = _checked_model(model)
    old = _checked_priors("old_priors", old_priors, model, allow_zero=False)
    return _shifted(model, old, _checked_priors("new_priors", new_priors, model, allow_zero=True))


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
        sample_weight: Non-negative; a weight of 2 counts a row twice.
        offset: Added to the scores, as in `jlogit.scores`.
        smoothing: How many rows the old shares count for. It is positive, so no class is ruled
            out, and shares that the rows cannot tell apart keep their old proportions.

    Warns:
        ConvergenceWarning: If the optimum was not reached. Under a trace, read ``converged``.
    """
    model, x = _checked_model(model), _data.matrix(x)
    old = _checked_priors("old_priors", old_priors, model, allow_zero=False)
    scores = regression.scores(model, x, offset=offset)
    weight = _data.weights(sample_weight, x.shape[:1])
    checks.non_negative("sample_weight", weight, scores.dtype)
    amount = checks.real("smoothing", smoothing)
    if amount.shape or not (is_traced(amount) or 0 < amount < np.inf):
        raise ValueError(f"smoothing is {smoothing}; give one positive number, such as 0.001.")
    result = _estimate(model, scores, old, weight, amount)
    warn_unless_converged(result)
    return result


def _checked_model(model: Logistic) -> Logistic:
    width = np.shape(as_array("coef", model.coef))[:1] if isinstance(model, Logistic) else ()
    model = checked_model("model", model, width[0] if width else 0)
    if model.link is not links.logit:
        raise ValueError(
            f"new priors add to the log-odds, which a {model.link.name} model's scores are not; "
            "fit it with the logit link."
        )
    return model


def _checked_priors(name: str, value: ArrayLike, model: Logistic, *, allow_zero: bool) -> AnyArray:
    priors, shape = checks.real(name, value), (model.num_classes or 2,)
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
    return priors


def _shares(counts: Array, dtype: np.dtype) -> Array:
    counts = jnp.where(counts >= 0, counts, jnp.nan).astype(dtype)
    return counts / counts.sum()


@control.jit
def _shifted(model: Logistic, old: Array, new: Array) -> Logistic:
    dtype = float_dtype(model.coef)
    old, new = _shares(old, dtype), _shares(new, dtype)
    shift = jnp.where((old > 0).all(), jnp.log(new / old), jnp.nan)
    if model.num_classes is None:
        shift = shift[1] - shift[0]
    else:
        shift -= shift.mean(where=new > 0)
    return dataclasses.replace(model, intercept=model.intercept + shift)


@control.jit
def _estimate(
    model: Logistic, scores: Array, old: Array, weight: Array | None, smoothing: Array
) -> PriorShift:
    dtype = scores.dtype
    if model.num_classes is None:
        probs = jnp.stack([links.logit.inverse(-scores), links.logit.inverse(scores)], -1)
    else:
        probs = jax.nn.softmax(scores)
    old = _shares(old, dtype)
    weight = jnp.ones(len(scores)) if weight is None else jnp.where(weight >= 0, weight, jnp.nan)
    weight, smoothing = weight.astype(dtype), jnp.where(smoothing > 0, smoothing, jnp.nan)
    total = weight.sum() + smoothing.astype(dtype)
    problem = _Mixture(probs / old, weight / total, old, smoothing.astype(dtype) / total)

    priors, num_steps, converged = _interior_point(lax.stop_gradient(problem))
    # Each Newton step from the optimum doubles the order to which derivatives are exact.
    for _ in range(2):
        priors *= 1 + problem.newton_step(priors, problem.floor, problem.floor)[0]
    priors = _shares(priors, dtype)
    status = outcome(converged, ~jnp.isfinite(priors).all())
    return PriorShift(_shifted(model, old, priors), priors, status, num_steps)


@record
class _Mixture:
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

    def newton_step(self, priors: Array, barrier: Array, slack: Array) -> tuple[Array, Array]:
        """The relative step with `barrier` in place of the floor, and the gradient in log(p)."""
        joint = self.ratios * priors
        posterior = joint / joint.sum(-1, keepdims=True)
        weight = self.weight[:, None]
        gradient = (weight * (posterior - priors)).sum(0) + barrier - self.smoothing * priors
        # The Hessian's rows add up to the expected shares. Taking those from a sum, and only the
        # covariance from a product, keeps the digits that a weak classifier needs.
        shares = (weight * posterior).sum(0)
        mean = shares / jnp.maximum(self.weight.sum(), jnp.finfo(shares.dtype).tiny)
        spread = posterior - mean
        hessian = matmul((weight * spread).T, spread) + jnp.outer(shares, mean) + jnp.diag(slack)
        scale = lax.stop_gradient(lax.rsqrt(jnp.diag(hessian)))
        step = scale * jnp.linalg.solve(scale * hessian * scale[:, None], scale * gradient)
        return step, gradient


def _interior_point(problem: _Mixture) -> tuple[Array, Array, Array]:
    """Primal-dual steps that lower a barrier to the floor: the optimum, steps and success."""
    eps = jnp.finfo(problem.old.dtype).eps

    def advance(state: _State) -> _State:
        priors, dual, count, _ = state
        slack = priors * dual
        level = jnp.maximum(problem.smoothing, 0.2 * slack.sum())
        step, gradient = problem.newton_step(priors, level * problem.old, slack)
        dual_step = level * problem.old / slack - 1 - step
        length = 0.95 / jnp.maximum(0.95, -jnp.minimum(step, dual_step).min())
        is_settled = (jnp.abs(step) < jnp.sqrt(eps)) | (jnp.abs(gradient) < 4 * eps * priors)
        done = (level == problem.smoothing) & is_settled.all()
        return priors * (1 + length * step), dual * (1 + length * dual_step), count + 1, done

    def is_running(state: _State) -> Array:
        priors, _, count, done = state
        return ~done & (count < _MAX_STEPS) & jnp.isfinite(priors).all()

    start = (problem.old, jnp.ones_like(problem.old), jnp.int32(0), jnp.bool_(False))
    priors, _, count, done = control.while_loop(is_running, advance, start)
    return priors, count, done
