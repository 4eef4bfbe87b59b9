"""Variational inference on one batch."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jlogit._arrays import AnyArray, ArrayLike, is_traced, record
from jlogit._solvers.status import ConvergenceWarning
from jlogit.bayes import _belief, _rows, _variational
from jlogit.bayes._belief import Belief
from jlogit.regression import _inputs

MAX_STEPS = 500


@record
class Approximation:
    """A Gaussian approximation of a posterior.

    Attributes:
        posterior: It can serve as the next prior.
        log_evidence: The ELBO, a lower bound on ``log P(y | x)`` under the prior.
    """

    posterior: Belief
    log_evidence: Float[Array, ""]
    converged: Bool[Array, ""]
    num_steps: Int[Array, ""]


def svi(
    key: Array,
    prior: Belief,
    x: ArrayLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Approximation:
    """The full-covariance Gaussian that maximises the ELBO of `numpyro_model`.

    The ELBO is computed by quadrature and climbed by natural gradients, so there is no learning
    rate and no sampling noise. A step costs O(rows x weights² + weights³).

    Args:
        key: A random key. The result for a binary model does not depend on it.
        prior: From `normal_prior`, or an earlier posterior. Its dtype sets the precision.
        x: Shape ``(rows, features)``.
        y: Bool, 0/1, -1/+1 or proportions.
        sample_weight: Multiplies each row's log-likelihood. A row of weight 0 is ignored.
        offset: Added to each row's score.
        tol: Stop when a step would gain fewer nats than this; about 1e-6 in float32 by default.
        max_steps: 500 by default.

    Raises:
        ValueError: For a bad shape or value. Under a trace a bad value gives a NaN posterior.

    Warns:
        ConvergenceWarning: If the steps ran out.

    Example:
        >>> prior = _belief.normal_prior(0)
        >>> result = svi(jax.random.key(0), prior, jnp.zeros((4, 0)), [1, 0, 0, 0])
        >>> round(float(result.posterior.mean.intercept), 2)
        -0.53
    """
    check_key(key)
    rows = _rows.checked("prior", prior, x, y, sample_weight, offset)
    result, is_bad = _svi(prior, rows, *_inputs.stopping(tol, max_steps, MAX_STEPS))
    if not is_traced(result.converged) and not result.converged:
        if is_bad and not is_traced(result):
            dtype = prior.loc.dtype
            _belief.check_values("prior", prior)
            _inputs.check_rows(_inputs.table(x), rows.y, rows.weight, None, dtype)
            _inputs.check_finite("offset", rows.offset, dtype)
        warnings.warn(
            f"SVI did not converge in {result.num_steps} steps; raise max_steps, or standardise "
            "the columns or narrow the prior if scores under it reach the millions.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


def check_key(key: Any) -> None:
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32):
        raise ValueError(f"key is a {type(key).__name__}; pass a key such as jax.random.key(0).")


@jax.jit
def _svi(
    prior: Belief, rows: _rows.Rows, tol: Array | None, max_steps: AnyArray
) -> tuple[Approximation, Array]:
    clean, is_skipped = _rows.cleaned(rows, prior.loc.dtype)
    evidence = _rows.evidence(prior, clean)
    guide, elbo, converged, steps = _variational.maximise(
        evidence, None, tol=tol, max_steps=max_steps
    )
    is_bad = is_skipped.any() | jnp.isnan(elbo)
    poison = jnp.where(is_bad, jnp.nan, 0).astype(elbo.dtype)
    posterior, elbo = jax.tree.map(lambda leaf: leaf + poison, (guide.belief(prior), elbo))
    return Approximation(posterior, elbo, converged & ~is_bad, steps), is_bad
