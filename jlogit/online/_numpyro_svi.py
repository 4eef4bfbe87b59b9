"""`jlogit.numpyro.SequentialSVI` on a belief's own model, as a learner."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jlogit._core import checks, control
from jlogit._core.arrays import AnyArray, matmul, weighted
from jlogit._core.records import record, static
from jlogit._data import Rows
from jlogit._gaussian import Belief, layout
from jlogit._gaussian import belief as beliefs
from jlogit.online import _filter, _refit, _scores, _settled, _stream
from jlogit.online._learner import Learner, LearnerState
from jlogit.online._report import Flags


@record
class NumPyroSVIState(LearnerState):
    """The state of `numpyro_svi`. Its size does not depend on the rows seen.

    Attributes:
        belief: Given all rows.
        base: The result of the last fit.
        pending: The rows since then, which only the filter has learned. Free slots have weight 0.
        key: With `num_fits`, it gives each fit its draws.
    """

    belief: Belief
    base: Belief
    pending: Rows
    key: Array
    num_fits: Int[Array, ""]


@record
class NumPyroSVI(Learner[NumPyroSVIState]):
    """The learner that `numpyro_svi` returns."""

    tol: AnyArray | None
    max_steps: AnyArray
    is_diagonal: bool = static()
    optimizer: Any = static()
    min_rows: int = static()

    _state_type = NumPyroSVIState

    def _start(self, key: Array, prior: Belief) -> NumPyroSVIState:
        beliefs.check_size(len(prior.loc), "use online.adf()")
        prior = beliefs.with_full_root(prior)
        _refit.check_room("min_rows", self.min_rows, _refit.most_rows(prior), prior)
        pending = _stream.empty(prior, self.min_rows)
        return NumPyroSVIState(_filter.aligned(prior), prior, pending, key, jnp.int32(0))

    def _learns_in_batches(self) -> bool:
        return True

    def _learn(
        self, state: NumPyroSVIState, rows: Rows, batch_size: int
    ) -> tuple[NumPyroSVIState, Array, Flags]:
        state, (moments, converged) = _stream.in_batches(self._learn_batch, state, rows, batch_size)
        log_probs = _scores.log_predictive(state.belief, *moments, y=rows.y)
        return state, log_probs, {"unconverged": ~converged}

    def _learn_batch(self, state: NumPyroSVIState, rows: Rows) -> tuple[NumPyroSVIState, Any]:
        filtered, moments = _settled.filter_rows(_filter.start(state.belief), rows)
        rows = rows.masked(~jax.vmap(lambda mean: jnp.isnan(mean).any())(moments[0]))
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), state.pending, rows)
        order = jnp.argsort(joined.weight == 0, stable=True)
        joined = joined.per_row(lambda values: values[order])
        is_due = (joined.weight > 0).sum() >= self.min_rows

        def refitted() -> tuple[Belief, Belief, Array]:
            fitted, converged = self._fit(state, joined)
            # If the fit fails only the filter knows these rows, so its belief becomes the base.
            base, converged = _refit.if_sound(fitted, converged, filtered.belief)
            return _filter.aligned(base), base, converged

        waiting = filtered.belief, state.base, jnp.bool_(True)
        belief, base, converged = control.replace_where(is_due, refitted, waiting)
        pending = _refit.first(joined, jnp.where(is_due, 0, self.min_rows), self.min_rows)
        state = NumPyroSVIState(belief, base, pending, state.key, state.num_fits + is_due)
        return state, (moments, jnp.full(len(rows.y), converged))

    def _fit(self, state: NumPyroSVIState, rows: Rows) -> tuple[Belief, Array]:
        """The posterior of `rows` under the base, NaN if none, and whether it converged."""
        from numpyro.infer import autoguide

        from jlogit._numpyro.sequential import SequentialSVI

        guide = autoguide.AutoNormal if self.is_diagonal else autoguide.AutoMultivariateNormal
        limits: dict[str, Any] = {"tol": self.tol, "max_steps": self.max_steps}
        engine, base = SequentialSVI(_model, guide, self.optimizer, local=(), **limits), state.base
        start = engine.init(jax.random.fold_in(state.key, state.num_fits), base, rows)
        # A fresh state holds a standard normal, which is this model's prior and a good first guide.
        loc, root = (part.astype(base.loc.dtype) for part in (start.loc, start.root))
        start = dataclasses.replace(start, loc=loc, root=root, num_batches=jnp.int32(1))
        fit, info = engine.update(start, base, rows)
        loc = jnp.where(jnp.isnan(info.log_evidence), jnp.nan, beliefs.colour(base, fit.loc))
        root = base.root * fit.root if self.is_diagonal else matmul(base.root, fit.root)
        return dataclasses.replace(base, loc=loc, root=root), info.converged


def _model(prior: Belief, rows: Rows) -> None:
    """The model of cleaned rows, with the weights in units of `prior`, which may be singular."""
    import numpyro
    from numpyro.distributions import Normal

    likelihood = prior.likelihood
    whitened = numpyro.sample("whitened", Normal(jnp.zeros_like(prior.loc)).to_event(1))
    weights = beliefs.colour(prior, jnp.asarray(whitened, prior.loc.dtype))
    latent = beliefs.linear_scores(prior, rows.x, weights) + likelihood.lift(rows.offset, 1)
    scores = likelihood.constrain(layout.scores_first(likelihood, latent))
    numpyro.factor("y", weighted(rows.weight, likelihood.log_prob(scores, rows.y)))


def numpyro_svi(
    *,
    guide: Any = None,
    optimizer: Any = None,
    min_rows: int = 32,
    tol: float | None = None,
    max_steps: int | None = None,
) -> NumPyroSVI:
    """A learner that fits each batch with NumPyro's SVI, under the last posterior as prior.

    It is `jlogit.numpyro.SequentialSVI` on the prior's model. Each row is predicted by a filter
    that has seen all rows before it. `svi` is faster and nearer exact Bayes on this model.

    Args:
        guide: One of NumPyro's Gaussian autoguides; `AutoMultivariateNormal` if None.
        optimizer: As in `SequentialSVI`. To save the learner, name it in ``custom``.
        min_rows: Shorter batches wait for a fit until they add up to this many rows. Meanwhile the
            filter's belief serves.
        tol: As in `SequentialSVI`.
        max_steps: As in `SequentialSVI`.
    """
    # NumPyro is slow to import, and no other learner needs it.
    from jlogit._numpyro import sequential

    return NumPyroSVI(
        *checks.stopping(tol, max_steps, sequential.MAX_STEPS),
        guide is not None and sequential.read_guide(guide, _model)[0],
        sequential.checked_optimizer(optimizer),
        checks.count("min_rows", min_rows),
    )
