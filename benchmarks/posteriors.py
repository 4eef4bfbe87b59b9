"""`bayes.svi` against plain NumPyro at the same accuracy, and beliefs about many weights."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions, infer
from numpyro.infer import autoguide
from scipy import sparse

from benchmarks import harness
from benchmarks.harness import Peer, Row
from evaluation import data
from jlogit import bayes, datasets, online

# The accuracy that both must reach: the error of a mean in reference sds, and that of an sd.
_MEAN_ERROR, _SD_ERROR = 0.06, 0.05
_RATES, _PARTICLES = (0.003, 0.01, 0.03), (1, 4, 16)


def _model(x: Any, y: Any) -> None:
    weights: Any = numpyro.sample("w", distributions.Normal(jnp.zeros(x.shape[1] + 1)).to_event(1))
    numpyro.sample("y", distributions.Bernoulli(logits=x @ weights[:-1] + weights[-1]), obs=y)


@partial(jax.jit, static_argnames="particles")
def _numpyro(key: Any, x: Any, y: Any, steps: Any, rate: Any, particles: int) -> tuple[Any, Any]:
    """Adam with a rate that falls to zero, as one compiled loop. A fixed rate does far worse."""
    guide = autoguide.AutoMultivariateNormal(_model, init_loc_fn=infer.init_to_median)
    adam = numpyro.optim.Adam(lambda step: rate * (1 - step / steps))
    svi = infer.SVI(_model, guide, adam, infer.Trace_ELBO(particles))
    state = jax.lax.fori_loop(0, steps, lambda _, s: svi.update(s, x, y)[0], svi.init(key, x, y))
    posterior = guide.get_posterior(svi.get_params(state))
    return posterior.mean, jnp.sqrt(posterior.variance)


def _tuned(x: Any, y: Any, is_accurate: Callable[..., bool]) -> tuple[str, Callable[[], Any]]:
    """The fastest of NumPyro's settings, each with the fewest steps that are accurate enough."""
    found, key = [], jax.random.key(0)
    for particles, rate in itertools.product(_PARTICLES, _RATES):
        for steps in (round(125 * 2 ** (k / 2)) for k in range(19)):
            call = partial(_numpyro, key, x, y, steps, rate, particles)
            jax.block_until_ready(_numpyro(key, x, y, 1, rate, particles))
            seconds, moments = harness.timed(call)
            if is_accurate(*moments):
                found.append((seconds, f"{steps} steps of {particles} particles", call))
                break
            if seconds > min([3.0, *(entry[0] for entry in found)]):
                break
    harness.require(found, "no setting of NumPyro reached the accuracy")
    return min(found, key=lambda entry: entry[0])[1:]


def german_credit_svi() -> list[Row]:
    x, y, mean, sd = data.german_credit()
    x, y = jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.int32)

    def errors(means: Any, sds: Any) -> tuple[float, float]:
        return np.abs((np.asarray(means) - mean) / sd).max(), np.abs(np.asarray(sds) / sd - 1).max()

    def is_accurate(means: Any, sds: Any) -> bool:
        return bool(np.all(np.less(errors(means, sds), (_MEAN_ERROR, _SD_ERROR))))

    fit = partial(bayes.svi, jax.random.key(0), bayes.normal_prior(24))
    cold, result = harness.first_call(lambda: fit(x, y))
    moments = result.posterior.loc, np.sqrt(np.diag(result.posterior.covariance))
    harness.require(is_accurate(*moments), "bayes.svi misses the reference posterior")
    setting, peer = _tuned(x, y, is_accurate)
    return harness.compare(
        "bayes.svi, German credit",
        lambda: fit(x, y),
        [Peer(f"NumPyro AutoMultivariateNormal, {setting}", peer, 5)],
        cold_seconds=cold,
        memory=harness.temporary_bytes(fit, x, y),
        accuracy="means within {:.3f} sd, sds within {:.1%}".format(*errors(*moments)),
    )


def sparse_thompson() -> list[Row]:
    width, key = 2**20, jax.random.key(0)
    arms = sparse.random_array((20, width), density=30 / width, rng=0).tocsr()  # pyright: ignore[reportCallIssue]
    belief = bayes.normal_prior(width, covariance="diagonal")
    choose = partial(online.thompson, key, belief, arms)

    def from_all_weights() -> Any:
        return (arms @ np.asarray(bayes.sample(key, belief).coef)).argmax()

    cold, _ = harness.first_call(choose)
    return harness.compare(
        "online.thompson, 20 arms of 2**20 hashed features",
        choose,
        [Peer("drawing every weight", from_all_weights, 3)],
        cold_seconds=cold,
        memory=None,
        accuracy="the same distribution of arms",
    )


def low_rank_filter() -> list[Row]:
    digits, learner = datasets.digits(), online.adf()
    order = np.random.default_rng(0).permutation(len(digits.y))
    x, y = np.asarray(digits.x)[order], np.asarray(digits.y)[order]

    def loss(**options: Any) -> float:
        prior = bayes.normal_prior(x.shape[1], num_classes=10, **options)
        state = learner.init(jax.random.key(0), prior)
        return float(np.mean(online.run(learner, state, x, y)[1].log_loss))

    low_rank = partial(loss, covariance="low_rank", rank=32)
    cold, found = harness.first_call(low_rank)
    excess = found - loss()
    harness.require(
        excess <= 0.04, "rank 32 loses over 0.04 nats a row more than a full covariance"
    )
    return harness.compare(
        "online.adf at rank 32, digits",
        low_rank,
        [],
        cold_seconds=cold,
        memory=None,
        accuracy=f"{excess:+.3f} nats a row beside a full covariance",
    )


CASES = [german_credit_svi, sparse_thompson, low_rank_filter]
