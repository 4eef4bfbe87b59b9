"""Gaussian posteriors of one batch: variational inference and Laplace's approximation."""

import dataclasses
import math
from functools import partial

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jlogit._core import checks, control, devices, dispatch, status
from jlogit._core.arrays import AnyArray, ArrayLike, float_dtype, is_traced
from jlogit._core.backend import xp
from jlogit._core.control import replace_where
from jlogit._core.records import record
from jlogit._core.status import Status
from jlogit._data import Rows, frames
from jlogit._gaussian import Belief, belief, full, low_rank_fit, variational
from jlogit._gaussian.evidence import Guide, evidence_of
from jlogit._matrix import MatrixLike, Sparse, is_sparse, to_scipy
from jlogit._quadrature import cubature
from jlogit.bayes import _modes, _priors, _rows
from jlogit.bayes._priors import Prior, ShrinkagePrior

# A softmax fit is finished on more nodes if its scores have a larger variance than this.
_WIDE_VARIANCE = 9.0
# The most that rounding a converged posterior's intercept may shift its scores.
_MAX_SHIFT = 1e-3


@record
class Approximation(status.Result):
    """A Gaussian approximation of a posterior.

    Attributes:
        posterior: It can serve as the next prior.
        log_evidence: An estimate of ``log P(y | x)`` under the prior. From `svi` it is the ELBO,
            a lower bound up to the error of its quadrature.
        status: A `Status` code; see `converged` and `explain`.
        num_steps: Steps on all rows.
    """

    posterior: Belief
    log_evidence: Float[Array, ""]
    status: Int[Array, ""]
    num_steps: Int[Array, ""]

    def _explain(self, status: Status) -> str:
        if status == Status.CONVERGED:
            return f"converged in {self.num_steps} steps."
        if status == Status.IMPRECISE:
            return (
                f"found a posterior that {self.posterior.loc.dtype} cannot express: a column lies "
                "so far from zero that the intercept rounds away its effect. Centre the columns."
            )
        # A search that stopped of its own accord would stop there again.
        remedy = {
            Status.MAX_STEPS: "raise max_steps, ",
            Status.INVALID_INPUT: "mend any bad value, ",
        }
        return (
            f"did not converge in {self.num_steps} steps; {remedy.get(status, '')}standardise the "
            "columns or narrow the prior."
        )


@record
class _Run:
    """One run of `_fit`.

    Attributes:
        is_rough: Whether it converged at scores too wide for its nodes; None if that cannot be.
    """

    result: Approximation
    guide: Guide | None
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
    """The Gaussian, in the form of the prior, that maximises the ELBO of `numpyro_model`.

    The ELBO is computed by quadrature and climbed by natural gradients, so there is no learning
    rate and no sampling noise. A step costs O(rows x weights² + weights³), or for a diagonal
    prior some products with `x`. Past 150 steps, which separable rows can need, Newton's method
    takes over. Under a low-rank prior a step costs about ``4 * rank`` products with `x`, and the
    precision is the one that `laplace` would keep of the Hessian averaged over the Gaussian.

    Args:
        key: A random key, which only orders the minibatches.
        prior: A normal, Laplace or Student-t prior, or an earlier posterior. Its dtype sets the
            precision.
        x: Shape ``(rows, features)``, dense or sparse.
        y: Bool, 0/1, -1/+1 or proportions; for softmax or ordinal, class indices.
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
        >>> result = svi(jax.random.key(0), prior, np.zeros((4, 0)), [1, 0, 0, 0])
        >>> round(float(result.posterior.mean.intercept), 2)
        -0.53
    """
    checks.key(key)
    if isinstance(prior, ShrinkagePrior) and prior.family == "horseshoe":
        raise ValueError("no Gaussian resembles a horseshoe's posterior; use bayes.nuts.")
    base = _priors.base_of(prior)
    batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
    with belief.precision_scope(prior, key, x, y, sample_weight, offset, tol, max_steps):
        rows, names = _rows.read(base, x, y, sample_weight, offset, converts=False)
        if batch_size and base.rank:
            raise ValueError("a low-rank prior takes no minibatches; leave out batch_size.")
        if batch_size and is_sparse(rows.x) and base.is_diagonal:
            raise ValueError("minibatches of a diagonal prior need dense x; leave out batch_size.")
        batch_size = batch_size if batch_size and batch_size < len(rows.y) else None
        result = approximate(key, prior, rows, tol, max_steps, batch_size)
    return _reported("SVI", result, base, rows, names)


def laplace(
    prior: Belief,
    x: MatrixLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    backend: str = "auto",
) -> Approximation:
    """The Gaussian at the posterior's mode whose precision is the Hessian there.

    A diagonal prior keeps the Hessian's diagonal, and a low-rank one its strongest directions too.
    The arguments, costs and errors are those of `svi`, which is more accurate when the data are
    few or nearly separable. As in
    `jlogit.fit`, a small host table is fitted by NumPy and compiles nothing; `backend` can be
    ``"numpy"`` or ``"jax"`` to override that choice. NumPy makes sparse rows dense, and takes
    no low-rank prior.

    Examples:
        >>> from jlogit import bayes
        >>> result = laplace(bayes.normal_prior(0), np.zeros((4, 0)), [1, 0, 0, 0])
        >>> round(float(result.posterior.mean.intercept), 3)
        -0.505
    """
    if isinstance(prior, ShrinkagePrior):
        raise ValueError(
            f"bayes.laplace needs a normal prior, and this one is {prior.family}; use bayes.nuts"
            f"{'' if prior.family == 'horseshoe' else ' or bayes.svi'}."
        )
    with belief.precision_scope(prior, x, y, sample_weight, offset, tol, max_steps):
        rows, names = _rows.read(prior, x, y, sample_weight, offset, converts=False)
        result = approximate(None, prior, rows, tol, max_steps, backend=backend)
    return _reported("Laplace's approximation", result, prior, rows, names)


def _reported(
    method: str, result: Approximation, prior: Belief, rows: Rows, names: frames.Names
) -> Approximation:
    dtype = jax.dtypes.canonicalize_dtype(result.log_evidence.dtype)
    if result.log_evidence.dtype != dtype:
        posterior = belief.returned(result.posterior, prior)
        rest = dispatch.to_jax(dataclasses.replace(result, posterior=None), dtype)
        result = dataclasses.replace(rest, posterior=posterior)
    if status.has_failed(result):
        if not is_traced(result) and int(result.status) == Status.INVALID_INPUT:
            _rows.raise_cause(prior, rows)
        status.warn(f"{method} {result.explain()}")
    return frames.attached(result, names)


def approximate(
    key: Array | None,
    prior: Prior,
    rows: Rows,
    tol: ArrayLike | None,
    max_steps: ArrayLike | None,
    batch_size: int | None = None,
    backend: str = "auto",
) -> Approximation:
    """SVI, or without a key Laplace's approximation, for rows of checked shapes. It is silent."""
    tol, max_steps = checks.stopping(tol, max_steps, variational.MAX_STEPS)
    base, others = _priors.base_of(prior), (key, prior, tol, max_steps)
    if base.rank and backend == "numpy":
        raise ValueError("backend='numpy' cannot fit a low-rank prior; leave backend out.")
    if key is None and dispatch.stays_on_host(
        backend,
        rows.x,
        (rows, others),
        seconds=_host_seconds(base, rows.x),
        is_built_in=base.likelihood.is_built_in,
    ):
        return _laplace_on_host(base, rows, tol, max_steps)
    # Padding would change which rows a key puts into each minibatch.
    size = None if batch_size else _rows.rounded_count(base.likelihood, rows, others)
    rows = _rows.on_device(rows, float_dtype(base.loc), size)
    fit = partial(_compiled_fit, key, prior, rows, tol, batch_size=batch_size)

    def solved() -> _Run:
        is_short = not is_traced(max_steps) and max_steps <= variational.NATURAL_STEPS
        if key is None or base.rank or is_short:
            return fit(max_steps)
        # Few fits need Newton's steps, so an eager call compiles them only when it does.
        if not is_traced(key, prior, rows, tol, max_steps):
            first = fit(np.asarray(variational.NATURAL_STEPS, max_steps.dtype))
            ended = first.result.status
            if not is_traced(ended) and int(ended) in (Status.CONVERGED, Status.INVALID_INPUT):
                return first
        return fit(max_steps, is_thorough=True)

    def refined(rough: _Run) -> _Run:
        steps, guess = rough.result.num_steps, lax.stop_gradient(rough.guide)
        fine = fit(max_steps - steps, guess=guess, num_nodes=cubature.FINE_NODES)
        result = dataclasses.replace(fine.result, num_steps=steps + fine.result.num_steps)
        return dataclasses.replace(fine, result=result)

    found = solved()
    if found.is_rough is not None and is_traced(found.is_rough):
        found = replace_where(found.is_rough, partial(refined, found), found)
    elif found.is_rough:
        found = refined(found)
    return found.result


def _host_seconds(prior: Belief, x: MatrixLike) -> float:
    """About how long NumPy takes to find the mode, if it needs no more steps than usual."""
    if isinstance(x, Sparse) or prior.rank:
        return math.inf
    (count, width), size = x.shape, len(prior.loc)
    scores = math.prod(prior.likelihood.score_shape)
    if prior.is_diagonal:
        return 1e-7 * count * (width + 20) * (1 + scores) + 1e-6 * size
    numbers, terms = count * scores * (size + 20), count * scores * size * width + 4 * size**3
    return 20 * (numbers * belief.SECONDS_PER_NUMBER + terms * belief.SECONDS_PER_TERM)


def _laplace_on_host(
    prior: Belief, rows: Rows, tol: AnyArray | None, max_steps: AnyArray
) -> Approximation:
    """The tolerance, the values that are refused and the result are those of the prior's dtype."""
    dtype = float_dtype(prior.loc)
    if is_sparse(rows.x):
        _rows.check_table_size(
            dataclasses.replace(prior, is_diagonal=False), rows.x.shape, 'use backend="jax"'
        )
        rows = dataclasses.replace(rows, x=to_scipy(rows.x).toarray())
    if dispatch.is_eager():
        _rows.raise_cause(prior, rows)
    tol = np.asarray(8 * np.finfo(dtype).eps) if tol is None else tol
    result = dispatch.in_numpy(_fit, None, prior, rows, tol, max_steps).result
    constants = np.abs(result.posterior.loc[belief.num_coefficients(prior) :])
    if result.status == Status.CONVERGED and (np.finfo(dtype).eps * constants > _MAX_SHIFT).any():
        result = dataclasses.replace(result, status=np.int32(Status.IMPRECISE))
    return dispatch.to_jax(result, dtype)


def _fit(
    key: Array | None,
    prior: Prior,
    rows: Rows,
    tol: Array | None,
    max_steps: AnyArray,
    batch_size: int | None = None,
    is_thorough: bool = False,
    guess: Guide | None = None,
    num_nodes: int = cubature.FIT_NODES,
) -> _Run:
    base = _priors.base_of(prior)
    clean, is_skipped = rows.cleaned(base.likelihood, base.loc.dtype)
    base, clean, origin = _rows.centred(base, clean, is_on_centred=_priors.is_centred(prior))
    evidence = dataclasses.replace(evidence_of(base, clean), num_nodes=num_nodes)
    if isinstance(prior, ShrinkagePrior):
        evidence = _priors.with_tails(evidence, prior)
    if base.rank:
        method = low_rank_fit.laplace if key is None else low_rank_fit.svi
        found = method(base, evidence, tol=tol, max_steps=max_steps)
    elif key is None:
        found = variational.find_mode(evidence, tol=tol, max_steps=max_steps)
    else:
        if guess is None:
            guess = variational.minibatch_guess(key, evidence, batch_size) if batch_size else None
            if _priors.is_student_t(prior):
                start = lax.stop_gradient(guess or variational.cautious(evidence))
                guess = _modes.better_start(evidence, base, clean, start)
        maximise = variational.maximise_thoroughly if is_thorough else variational.maximise
        found = maximise(evidence, guess, tol=tol, max_steps=max_steps)
    gaussian, value, converged, steps = found
    guide, posterior = (
        (gaussian, gaussian.belief(base)) if isinstance(gaussian, Guide) else (None, gaussian)
    )
    is_bad = is_skipped.any() | xp.isnan(value)
    poison = xp.where(is_bad, xp.nan, 0).astype(value.dtype)
    posterior = belief.uncentred(posterior, origin)
    posterior, value = jax.tree.map(lambda leaf: leaf + poison, (posterior, value))
    is_rough = None
    if guide and key is not None and base.likelihood.needs_fine_nodes and not base.is_diagonal:
        variance = full.score_variance(*lax.stop_gradient((evidence, guide)))
        is_rough = (variance > _WIDE_VARIANCE) & converged & ~is_bad
    result = Approximation(
        posterior, value, status.outcome(converged, is_bad, steps >= max_steps), steps
    )
    return _Run(result, guide, is_rough)


_compiled_fit = control.jit(
    devices.reduces_rows(_fit), static_argnames=("batch_size", "is_thorough", "num_nodes")
)
