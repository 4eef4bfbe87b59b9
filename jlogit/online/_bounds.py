"""Upper bounds on the summed loss of exact Bayes, and regret against a fixed model."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jlogit import bayes, likelihoods, regression
from jlogit._core import buckets, control, status
from jlogit._core.arrays import AnyArray, ArrayLike, as_indices, is_traced, matmul, owned, weighted
from jlogit._core.records import record
from jlogit._core.status import Status
from jlogit._data import Rows
from jlogit._gaussian import Belief, full, variational
from jlogit._gaussian import belief as beliefs
from jlogit._gaussian.evidence import evidence_of
from jlogit._matrix import MatrixLike, map_rows
from jlogit.online import _padding, _report, _scores, _stream


@record
class Bounds:
    """Upper bounds, in nats, on the summed loss of exact Bayes. One that does not apply is inf.

    Below, the prior is ``N(0, s² I)``, the ``T`` rows have ``d`` columns and length at most ``R``,
    and ``L_w`` is the summed loss of the fixed weights ``w``. Each bound is minimised over ``w``.
    All but `variational` need the logit link. For a softmax of ``K`` classes, ``2s²`` takes the
    place of ``s²`` beside ``R²`` and ``X'X``, and the log determinant counts ``K - 1`` times.

    Attributes:
        variational: Banerjee's Theorem 4, ``E_Q L_w + KL(Q, prior)``, at the best Gaussian ``Q``.
            For a softmax it is integrated on quasi-random nodes, and so is an estimate.
        banerjee: Theorem 5 sharpened and for any scale, ``exp(s²R²/2) L_w + |w|²/(2s²)``.
        kakade_ng: ``L_w + |w|²/(2s²) + log det(I + s² X'X/4) / 2``.
        paper_banerjee: Theorem 5 as printed, ``2 L_w + |w|²/(2s²)``. It needs ``s²R² <= log 4``.
        paper_kakade_ng: As Banerjee quotes it, with last term ``d log(1 + T s²R²/d) / 2``.
            It is for a binary model only.
        best: The least of them.
        converged: Whether the minimisations converged. If not, the bounds hold but may be loose.
    """

    variational: Float[Array, " *prefixes"]
    banerjee: Float[Array, " *prefixes"]
    kakade_ng: Float[Array, " *prefixes"]
    paper_banerjee: Float[Array, " *prefixes"]
    paper_kakade_ng: Float[Array, " *prefixes"]
    best: Float[Array, " *prefixes"]
    converged: Bool[Array, " *prefixes"]


def bounds(
    prior: Belief,
    x: MatrixLike,
    y: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    prefixes: ArrayLike | None = None,
) -> Bounds:
    """What exact Bayes can lose at most on this stream, in any order of its rows.

    Any Gaussian prior will do: the bounds are taken in the coordinates where it is standard
    normal. Rows that a learner would skip are left out, with a `StreamWarning`.

    Args:
        prior: From `bayes.normal_prior`, or an earlier posterior.
        x: Shape ``(rows, features)``.
        y: The labels.
        offset: Added to the scores.
        prefixes: Numbers of rows. If given, each field is a curve with the bound for that many
            first rows. Each point costs a few fits.

    Examples:
        >>> prior = bayes.normal_prior(1, fit_intercept=False)
        >>> result = bounds(prior, jnp.ones((100, 1)), jnp.ones(100))
        >>> round(float(result.paper_banerjee), 1), round(float(result.best), 1)
        (11.6, 9.8)
    """
    prior, given, counts = _arguments(prior, x, y, offset, prefixes)
    result, is_bad = _bounds(prior, _padding.rows(prior, *given), _padded(counts))
    if counts is not None:
        result = jax.tree.map(partial(buckets.trimmed, size=len(counts)), result)
    _warn_of_bad_rows(is_bad, prior, given)
    _warn_unless(result.converged, "the bounds hold but may be loose")
    return result


def regret(
    prior: Belief,
    x: MatrixLike,
    y: ArrayLike,
    log_loss: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    prefixes: ArrayLike | None = None,
) -> Float[Array, " points"]:
    """A learner's summed loss less that of the best fixed model in hindsight, as a curve.

    The fixed model has no penalty, so on separable rows its loss is near zero. A learner that
    follows a drifting stream can have negative regret.

    Args:
        prior: Tells the kind of model; its scale plays no part.
        x: Shape ``(rows, features)``.
        y: The labels.
        log_loss: ``info.log_loss`` from running the learner on these rows. Rows with NaN are left
            out, with a `StreamWarning`.
        offset: Added to the scores.
        prefixes: Numbers of rows. If given, there is one point for each, against the best model
            for that many first rows. By default there is one point per row, against the one model
            that is best for the whole stream.
    """
    prior, given, counts = _arguments(prior, x, y, offset, prefixes)
    losses, shape = _stream.numbers("log_loss", log_loss), given[1].shape
    if losses.shape != shape:
        # The rows' own shapes are checked first.
        jax.eval_shape(_dense_rows, prior, given)
        raise ValueError(
            f"log_loss has shape {losses.shape}, expected {shape}; pass info.log_loss."
        )
    rows = _padding.rows(prior, *given) if buckets.may_pad(losses) else owned(given)
    if rows[1].shape != shape:
        losses = buckets.padded(losses, len(rows[1]))
    curve, converged, is_bad = _regret(prior, rows, _padded(counts), losses)
    _warn_of_bad_rows(is_bad, prior, given)
    _warn_unless(converged, "the regret may be too low")
    return buckets.trimmed(curve, len(given[1] if counts is None else counts))


def is_certified(likelihood: likelihoods.Likelihood) -> bool:
    """Whether the proofs cover `likelihood`."""
    return likelihood == likelihoods.Bernoulli() or type(likelihood) is likelihoods.Categorical


def _arguments(prior: Any, x: Any, y: ArrayLike, offset: ArrayLike | None, prefixes: Any) -> tuple:
    beliefs.check_values("prior", beliefs.checked("prior", prior))
    kinds = likelihoods.Bernoulli, likelihoods.Categorical
    likelihoods.require(prior.likelihood, "a loss bound or regret", *kinds)
    if len(prior.loc) > beliefs.MAX_WEIGHTS:
        raise ValueError(
            f"{len(prior.loc):,} weights are past the limit of {beliefs.MAX_WEIGHTS:,}; take the "
            "best fixed model's loss from jlogit.fit, which accepts wide sparse data."
        )
    x = _stream.features(x)
    if prefixes is not None:
        prefixes = as_indices("prefixes", prefixes)
        count = x.shape[0] if x.shape else 0
        is_bad = not is_traced(prefixes) and not np.isin(prefixes, np.arange(count + 1)).all()
        if prefixes.ndim != 1 or is_bad:
            raise ValueError(
                f"prefixes is {prefixes}; give a list of row counts from 0 to {count}."
            )
    return prior, (x, _stream.numbers("y", y), None, _stream.numbers("offset", offset)), prefixes


def _padded(prefixes: AnyArray | None) -> AnyArray | None:
    """With more of length 0, whose fits are done at once."""
    if prefixes is None or not buckets.may_pad(prefixes):
        return prefixes
    return buckets.padded(prefixes, buckets.bucket(len(prefixes)))


def _warn_of_bad_rows(is_bad: Array, prior: Belief, given: Any) -> None:
    if is_traced(is_bad):
        return
    is_bad = buckets.trimmed(is_bad, len(given[1]))
    _report.warn_if_mixed(prior, given[1], None, is_bad)
    if np.asarray(is_bad).any():
        otherwise = "a log_loss of NaN; see the learner's info.skipped"
        _report.warn_of_skipped(is_bad, prior, given, otherwise=otherwise)


def _warn_unless(converged: Array, consequence: str) -> None:
    if not is_traced(converged) and not np.asarray(converged).all():
        status.warn(
            f"a minimisation did not converge, so {consequence}. Standardise the columns.",
        )


def _dense_rows(prior: Belief, given: tuple) -> tuple[Rows, Bool[Array, " rows"]]:
    rows, is_bad = _stream.cleaned(prior, *given)
    # A fit needs a row, so a stream without any gets one of padding.
    return _stream.dense(rows, prior) if len(rows.y) else _stream.empty(prior, 1), is_bad


def _first(rows: Rows, count: Array) -> Rows:
    return rows.masked(jnp.arange(len(rows.y)) < count)


@control.jit
def _bounds(prior: Belief, given: tuple, prefixes: Array | None) -> tuple[Bounds, Array]:
    prior = beliefs.with_full_root(prior)
    rows, is_bad = _dense_rows(prior, given)

    def of(rows: Rows) -> Bounds:
        fit = bayes.svi(
            jax.random.key(0), prior, rows.x, rows.y, sample_weight=rows.weight, offset=rows.offset
        )
        others, converged = jnp.full(4, jnp.inf, prior.loc.dtype), True
        if is_certified(prior.likelihood):
            others, converged = _closed_forms(prior, rows)
        values = jnp.append(-fit.log_evidence, others)
        values = jnp.where(jnp.isnan(values), jnp.inf, values)
        fields = [*values, values.min(), fit.converged & converged]
        return Bounds(*fields)

    if prefixes is None:
        return of(rows), is_bad
    return lax.map(lambda count: of(_first(rows, count)), prefixes), is_bad


class _Stream(NamedTuple):
    """What the closed forms need, in the coordinates ``w`` where the prior is standard normal.

    Attributes:
        variance: The largest prior variance of a label's margin over another class.
        curvature_root: ``C`` such that no Hessian of ``L_w`` exceeds ``C'C``.
        least: For a factor, the minimum of ``factor * L_w + |w|²/2`` and whether it was found.
    """

    variance: Float[Array, ""]
    curvature_root: Float[Array, "rows weights"]
    least: Callable[[Array], tuple[Array, Array]]


def _closed_forms(prior: Belief, rows: Rows) -> tuple[Array, Array]:
    """Banerjee's and Kakade and Ng's bounds, sharpened and then as printed."""
    stream = (_softmax_stream if prior.num_classes else _logit_stream)(prior, rows)
    factor, size = jnp.exp(stream.variance / 2), len(prior.loc)
    is_huge = factor > 1 / jnp.finfo(factor.dtype).eps ** 2
    factors = jnp.stack([jnp.where(is_huge, 1, factor), 1, 2]).astype(factor.dtype)
    (sharp, once, twice), converged = lax.map(stream.least, factors)
    # The determinant comes from a factor, since raw columns make X'X too ill-conditioned to form.
    upper = jnp.concatenate([stream.curvature_root, jnp.eye(size, dtype=once.dtype)])
    quoted = size / 2 * jnp.log1p(rows.weight.sum() * stream.variance / size)
    values = [
        jnp.where(is_huge, jnp.inf, sharp),
        once + jnp.log(jnp.abs(jnp.diag(jnp.linalg.qr(upper, "r")))).sum(),
        jnp.where(factor <= 2, twice, jnp.inf),
        once + (jnp.inf if prior.num_classes else quoted),
    ]
    return jnp.stack(values), converged.all()


def _logit_stream(prior: Belief, rows: Rows) -> _Stream:
    centres, loadings = beliefs.whiten(prior, rows.x, rows.offset)
    loadings = rows.weight[:, None] * loadings
    white = dataclasses.replace(prior, fit_intercept=False)

    def least(factor: Array) -> tuple[Array, Array]:
        coef, losses, converged = _fixed_model(
            white, dataclasses.replace(rows, x=loadings, offset=centres), 1 / factor
        )
        return factor * losses.sum() + (coef**2).sum() / 2, converged

    return _Stream((loadings**2).sum(1).max(), loadings / 2, least)


def _softmax_stream(prior: Belief, rows: Rows) -> _Stream:
    evidence = evidence_of(prior, rows)

    def widest_margin(x: Array, y: Array) -> Array:
        loadings = beliefs.whiten(prior, x, None)[1]
        return ((loadings - loadings[y]) ** 2).sum(1).max()

    def least(factor: Array) -> tuple[Array, Array]:
        repeated = dataclasses.replace(evidence, weight=factor * rows.weight)
        mode, converged, _ = variational.climb(
            repeated, None, None, variational.MAX_STEPS, at_mean=True
        )
        return -mode.value, converged

    cost = prior.likelihood.num_classes * len(prior.loc)
    variances = map_rows(widest_margin, rows.x, rows.y, cost=cost)
    # No Hessian in the scores exceeds half the matrix that centres them (Böhning's bound).
    loadings = prior.likelihood.with_reference(full.condensed(evidence), 1)
    root = (loadings - loadings.mean(1, keepdims=True)).reshape(-1, len(prior.loc)) / 2**0.5
    return _Stream(weighted(rows.weight, variances).max(), root, least)


def _fixed_model(like: Belief, rows: Rows, l2: Any) -> tuple[Array, Array, Array]:
    """The best fixed weights, each row's loss under them, and whether they were found."""
    x = rows.x
    if like.fit_intercept:
        # Uncentred, a column far from zero cannot be told from the intercept.
        centre = matmul(rows.weight, x) / jnp.maximum(rows.weight.sum(), 1)
        x = jnp.column_stack([x - centre, jnp.ones_like(rows.weight)])
    # A fit refuses an empty prefix, so it gets one more row, of zeros, whose loss is constant.
    padded = jax.tree.map(
        lambda values: jnp.concatenate([values, jnp.zeros((1, *values.shape[1:]), values.dtype)]),
        dataclasses.replace(rows, x=x),
    )
    fit = regression.fit(
        padded.x,
        padded.y,
        likelihood=like.likelihood,
        l2=l2,
        sample_weight=padded.weight.at[-1].set(1),
        offset=padded.offset,
        fit_intercept=False,
    )
    coef = fit.model.coef
    losses = _scores.losses(like, _scores.log_probs(like, matmul(x, coef) + rows.offset), rows.y)
    is_found = fit.converged | (fit.status == Status.SEPARATED)
    return coef, weighted(rows.weight, losses), is_found


@control.jit
def _regret(
    prior: Belief, given: tuple, prefixes: Array | None, log_loss: Array
) -> tuple[Array, Array, Array]:
    rows, is_bad = _dense_rows(prior, given)
    losses = jnp.zeros_like(rows.weight).at[: len(log_loss)].set(log_loss.astype(rows.weight.dtype))
    rows, is_bad = rows.masked(~jnp.isnan(losses)), is_bad | jnp.isnan(log_loss)

    def regrets(rows: Rows) -> tuple[Array, Array]:
        _, fixed, converged = _fixed_model(prior, rows, 0.0)
        return jnp.where(rows.weight > 0, losses - fixed, 0), converged

    if prefixes is None:
        steps, converged = regrets(rows)
        return jnp.cumsum(steps)[: len(log_loss)], converged, is_bad

    def total(count: Array) -> tuple[Array, Array]:
        steps, converged = regrets(_first(rows, count))
        return steps.sum(), converged

    return *lax.map(total, prefixes), is_bad
