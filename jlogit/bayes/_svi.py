"""Gaussian posteriors of one batch: variational inference and Laplace's approximation."""

import dataclasses
import operator
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jlogit._core import control, devices
from jlogit._core.arrays import AnyArray, ArrayLike, is_traced
from jlogit._core.control import replace_where
from jlogit._core.records import record
from jlogit._core.status import ConvergenceWarning
from jlogit._matrix import MatrixLike, Sparse
from jlogit.bayes import _cubature, _full, _modes, _origin, _priors, _rows, _variational
from jlogit.bayes._belief import Belief
from jlogit.bayes._evidence import Guide, with_tails
from jlogit.bayes._priors import Prior, ShrinkagePrior
from jlogit.regression import _inputs

MAX_STEPS = 500
# A softmax fit is finished on more nodes if its scores have a larger variance than this. Up to
# three classes the usual nodes cover a plane, and are within 0.1 nats even for wide scores.
_WIDE_VARIANCE, _FEW_CLASSES = 9.0, 3


@record
class Approximation:
    """A Gaussian approximation of a posterior.

    Attributes:
        posterior: It can serve as the next prior.
        log_evidence: An estimate of ``log P(y | x)`` under the prior. From `svi` it is the ELBO,
            a lower bound up to the error of its quadrature.
        num_steps: Steps on all rows.
    """

    posterior: Belief
    log_evidence: Float[Array, ""]
    converged: Bool[Array, ""]
    num_steps: Int[Array, ""]


@record
class _Outcome:
    """One run of `_fit`.

    Attributes:
        is_rough: Whether it converged at scores too wide for its nodes; None if that cannot be.
    """

    result: Approximation
    guide: Guide
    is_bad: Bool[Array, ""]
    is_rough: Bool[Array, ""] | None


def svi(
    key: Array,
    prior: Prior,
    x: MatrixLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    batch_size: int | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Approximation:
    """The Gaussian, full or diagonal like the prior, that maximises the ELBO of `numpyro_model`.

    The ELBO is computed by quadrature and climbed by natural gradients, so there is no learning
    rate and no sampling noise. A step costs O(rows x weights² + weights³), or for a diagonal
    prior some products with `x`. Past 150 steps, which separable rows can need, Newton's method
    takes over.

    Args:
        key: A random key, which only orders the minibatches.
        prior: A normal, Laplace or Student-t prior, or an earlier posterior. Its dtype sets the
            precision.
        x: Shape ``(rows, features)``, dense or sparse.
        y: Bool, 0/1, -1/+1 or proportions; for softmax, class indices.
        sample_weight: Multiplies each row's log-likelihood. A row of weight 0 is ignored.
        offset: Added to each row's scores.
        batch_size: If given, the first pass takes a stochastic step per minibatch of dense rows.
            Steps on all rows then remove the noise, so the optimum is the same.
        tol: Stop when a step would gain fewer nats than this; about 1e-6 in float32 by default.
        max_steps: 500 by default.

    Raises:
        ValueError: For a bad shape or value. Under a trace a bad value gives a NaN posterior.

    Warns:
        ConvergenceWarning: If the steps ran out.

    Examples:
        >>> from jlogit import bayes
        >>> prior = bayes.normal_prior(0)
        >>> result = svi(jax.random.key(0), prior, jnp.zeros((4, 0)), [1, 0, 0, 0])
        >>> round(float(result.posterior.mean.intercept), 2)
        -0.53
    """
    check_key(key)
    if isinstance(prior, ShrinkagePrior) and prior.family == "horseshoe":
        raise ValueError("no Gaussian resembles a horseshoe's posterior; use bayes.nuts.")
    base = _priors.base_of(prior)
    rows = _rows.checked("prior", base, x, y, sample_weight, offset, sparse=True)
    if batch_size is not None:
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size is {batch_size}; give an integer of at least 1, or None.")
        if isinstance(rows.x, Sparse) and base.is_diagonal:
            raise ValueError("minibatches of a diagonal prior need dense x; leave out batch_size.")
        batch_size = operator.index(batch_size) if batch_size < len(rows.y) else None
    result, is_bad = approximate(key, prior, rows, tol, max_steps, batch_size)
    _report("SVI", result, is_bad, base, x, rows, max_steps)
    return result


def laplace(
    prior: Belief,
    x: MatrixLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Approximation:
    """The Gaussian at the posterior's mode whose precision is the Hessian there.

    A diagonal prior keeps the Hessian's diagonal. The arguments, costs and errors are those of
    `svi`, which is more accurate when the data are few or nearly separable.

    Examples:
        >>> from jlogit import bayes
        >>> result = laplace(bayes.normal_prior(0), jnp.zeros((4, 0)), [1, 0, 0, 0])
        >>> round(float(result.posterior.mean.intercept), 3)
        -0.505
    """
    if isinstance(prior, ShrinkagePrior):
        raise ValueError(
            f"bayes.laplace needs a normal prior, and this one is {prior.family}; use bayes.nuts"
            f"{'' if prior.family == 'horseshoe' else ' or bayes.svi'}."
        )
    rows = _rows.checked("prior", prior, x, y, sample_weight, offset, sparse=True)
    result, is_bad = approximate(None, prior, rows, tol, max_steps)
    _report("Laplace's approximation", result, is_bad, prior, x, rows, max_steps)
    return result


def check_key(key: Any) -> None:
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32):
        raise ValueError(f"key is a {type(key).__name__}; pass a key such as jax.random.key(0).")


def _report(
    method: str,
    result: Approximation,
    is_bad: Array,
    prior: Belief,
    x: Any,
    rows: _rows.Rows,
    max_steps: Any,
) -> None:
    if is_traced(result.converged) or result.converged:
        return
    if is_bad and not is_traced(result):
        _rows.check_values(prior, x, rows)
    # A search that stopped of its own accord would stop there again.
    more = "raise max_steps, " * bool(result.num_steps >= (max_steps or MAX_STEPS))
    warnings.warn(
        f"{method} did not converge in {result.num_steps} steps; {more}standardise the columns or "
        "narrow the prior.",
        ConvergenceWarning,
        stacklevel=3,
    )


def approximate(
    key: Array | None,
    prior: Prior,
    rows: _rows.Rows,
    tol: Any,
    max_steps: Any,
    batch_size: int | None = None,
) -> tuple[Approximation, Array]:
    """SVI, or without a key Laplace's approximation; and whether the input was bad."""
    tol, max_steps = _inputs.stopping(tol, max_steps, MAX_STEPS)
    fit = partial(_fit, key, prior, rows, tol, batch_size=batch_size)

    def solved() -> _Outcome:
        if key is None or (not is_traced(max_steps) and max_steps <= _variational.NATURAL_STEPS):
            return fit(max_steps)
        # Few fits need Newton's steps, so an eager call compiles them only when it does.
        if not is_traced(key, prior, rows, tol, max_steps):
            first = fit(np.asarray(_variational.NATURAL_STEPS, max_steps.dtype))
            if not is_traced(first.is_bad) and (first.result.converged or first.is_bad):
                return first
        return fit(max_steps, is_thorough=True)

    def refined(rough: _Outcome) -> _Outcome:
        steps, guess = rough.result.num_steps, lax.stop_gradient(rough.guide)
        fine = fit(max_steps - steps, guess=guess, num_nodes=_cubature.FINE_NODES)
        result = dataclasses.replace(fine.result, num_steps=steps + fine.result.num_steps)
        return dataclasses.replace(fine, result=result)

    found = solved()
    if found.is_rough is not None and is_traced(found.is_rough):
        found = replace_where(found.is_rough, partial(refined, found), found)
    elif found.is_rough:
        found = refined(found)
    return found.result, found.is_bad


@partial(control.jit, static_argnames=("batch_size", "is_thorough", "num_nodes"))
@devices.reduces_rows
def _fit(
    key: Array | None,
    prior: Prior,
    rows: _rows.Rows,
    tol: Array | None,
    max_steps: AnyArray,
    batch_size: int | None = None,
    is_thorough: bool = False,
    guess: Guide | None = None,
    num_nodes: int = _cubature.FIT_NODES,
) -> _Outcome:
    base = _priors.base_of(prior)
    clean, is_skipped = _rows.cleaned(rows, base.loc.dtype, base.num_classes)
    base, clean, origin = _origin.centred(base, clean, is_on_centred=_priors.is_centred(prior))
    evidence = dataclasses.replace(_rows.evidence(base, clean), num_nodes=num_nodes)
    if isinstance(prior, ShrinkagePrior):
        evidence = with_tails(evidence, prior)
    if key is None:
        found = _variational.find_mode(evidence, tol=tol, max_steps=max_steps)
    else:
        if guess is None:
            guess = _variational.minibatch_guess(key, evidence, batch_size) if batch_size else None
            if _priors.is_student_t(prior):
                start = lax.stop_gradient(guess or _variational.cautious(evidence))
                guess = _modes.better_start(evidence, base, clean, start)
        maximise = _variational.maximise_thoroughly if is_thorough else _variational.maximise
        found = maximise(evidence, guess, tol=tol, max_steps=max_steps)
    guide, value, converged, steps = found
    is_bad = is_skipped.any() | jnp.isnan(value)
    poison = jnp.where(is_bad, jnp.nan, 0).astype(value.dtype)
    posterior = _origin.uncentred(guide.belief(base), origin)
    posterior, value = jax.tree.map(lambda leaf: leaf + poison, (posterior, value))
    is_rough = None
    if key is not None and (base.num_classes or 2) > _FEW_CLASSES and not base.is_diagonal:
        variance = _full.score_variance(*lax.stop_gradient((evidence, guide)))
        is_rough = (variance > _WIDE_VARIANCE) & converged & ~is_bad
    result = Approximation(posterior, value, converged & ~is_bad, steps)
    return _Outcome(result, guide, is_bad, is_rough)
