"""The calls that take sharded input give what they give on one device, on each kind of mesh.

`SHARDED` names them as the table in docs/numerics.md does. test_devices.py runs this file.
"""

import functools

import jax
import numpy as np
import pytest

import jlogit
from jlogit import bayes, crf, expfam, online
from jlogit.expfam import kernels
from tests.sharding.programs import assert_same, mesh_of, split

KEY, PRIOR = jax.random.key(0), bayes.normal_prior(6)
X, Y = np.random.default_rng(0).normal(size=(24, 6)), np.arange(24) % 2
MODEL = jlogit.Logistic(np.linspace(-1, 1, 6), 0.2)
GAUSSIAN, FOLDS = expfam.Gaussian(covariance="diagonal"), np.arange(24) // 12
RBF = kernels.RBF(3.0)


def chain(x):
    return crf.Chain(x.reshape(-1, 3, 2), np.array([[0.4, -0.7], [0.1, 0.9]]))


def tags(y):
    return (y[:, None] + np.arange(3)) % 2


def packed(x):
    return crf.Chain(x.reshape(-1, 3, 2), np.eye(2), resets=x.reshape(-1, 3, 2)[..., 0] > 0)


def on_segments(segments):
    drawn = crf.sample(KEY, segments)
    measures = crf.log_partition, crf.marginals, crf.entropy, crf.viterbi
    return crf.log_prob(segments, drawn), [measure(segments) for measure in measures]


SHARDED = {
    "fit": lambda x, y: jlogit.fit(x, y, l2=1).model,
    "fit_path": lambda x, y: jlogit.fit_path(x, y, l2="auto", num_penalties=2).objective,
    "cross_validate": lambda x, y: jlogit.cross_validate(x, y, FOLDS, l2=[2, 1]).log_loss,
    "scores": lambda x, y: jlogit.scores(MODEL, x),
    "predict": lambda x, y: jlogit.predict(MODEL, x),
    "predict_proba": lambda x, y: jlogit.predict_proba(MODEL, x),
    "predict_log_proba": lambda x, y: jlogit.predict_log_proba(MODEL, x),
    "log_likelihood": lambda x, y: jlogit.log_likelihood(MODEL, x, y),
    "objective": lambda x, y: jlogit.objective(MODEL, x, y, l2=1),
    "likelihoods.bernoulli_log_prob": lambda x, y: jlogit.likelihoods.bernoulli_log_prob(
        x[:, 0], y
    ),
    "likelihoods.categorical_log_prob": lambda x, y: jlogit.likelihoods.categorical_log_prob(x, y),
    "crf.log_partition": lambda x, y: crf.log_partition(chain(x)),
    "crf.score": lambda x, y: crf.score(chain(x), tags(y)),
    "crf.log_prob": lambda x, y: crf.log_prob(chain(x), tags(y)),
    "crf.partial_log_prob": lambda x, y: crf.partial_log_prob(chain(x), chain(x).emissions < 2),
    "crf.marginals": lambda x, y: crf.marginals(chain(x)),
    "crf.log_marginals": lambda x, y: crf.log_marginals(packed(x)),
    "crf.span_log_prob": lambda x, y: crf.span_log_prob(packed(x), tags(y), [0, 1], [2, 3]),
    "crf.sequence_log_probs": lambda x, y: crf.sequence_log_probs(packed(x), tags(y)),
    "crf.weighted_loss": lambda x, y: crf.weighted_loss(packed(x), tags(y), tag_weights=[1, 3]),
    "crf.softmax_margin_loss": lambda x, y: crf.softmax_margin_loss(packed(x), tags(y)),
    "crf.pair_marginals": lambda x, y: crf.pair_marginals(chain(x)),
    "crf.entropy": lambda x, y: crf.entropy(chain(x)),
    "crf.kl": lambda x, y: crf.kl(chain(x), chain(-x)),
    "crf.viterbi": lambda x, y: crf.viterbi(chain(x)),
    "crf.top_k": lambda x, y: crf.top_k(chain(x), 2),
    "crf.marginal_decode": lambda x, y: crf.marginal_decode(chain(x)),
    "crf.sample": lambda x, y: crf.sample(KEY, chain(x), 2),
    "crf.Segments": lambda x, y: on_segments(crf.Segments(x.reshape(-1, 3, 1, 2), np.eye(2))),
    "crf.constrain": lambda x, y: crf.log_partition(
        crf.constrain(chain(x), crf.Constraints(~np.eye(2, dtype=bool)))
    ),
    "bayes.svi": lambda x, y: bayes.svi(KEY, PRIOR, x, y).posterior.mean,
    "bayes.laplace": lambda x, y: bayes.laplace(PRIOR, x, y).posterior.mean,
    "bayes.predict_proba": lambda x, y: bayes.predict_proba(PRIOR, x + 1),
    "expfam.fit": lambda x, y: expfam.fit(GAUSSIAN, x, y).means,
    "expfam.predict_proba": lambda x, y: expfam.predict_proba(expfam.fit(GAUSSIAN, x, y), x),
    "expfam.fit_mixture": lambda x, y: (
        expfam.fit_mixture(KEY, GAUSSIAN, x + 5 * y[:, None], num_classes=2).model.means
    ),
    "expfam.fit_hmm": lambda x, y: expfam.fit_hmm(
        GAUSSIAN, x.reshape(4, 6, 6), y.reshape(4, 6), num_states=2
    ),
    "expfam.kernels.fit": lambda x, y: kernels.scores(kernels.fit(RBF, x, y).model, x),
    "expfam.kernels.gram": lambda x, y: kernels.gram(RBF, x),
    "expfam.kernels.nystrom": lambda x, y: (kernels.nystrom(KEY, RBF, x, 5)(x) ** 2).sum(1),
    "expfam.kernels.random_fourier": lambda x, y: kernels.random_fourier(KEY, RBF, x, 4)(x),
}


@pytest.mark.parametrize("name", SHARDED)
def test_call(name):
    right = SHARDED[name](X, Y)
    for mesh in ("explicit", "automatic 2-D"):
        assert_same(SHARDED[name](*split(mesh_of(mesh), X, Y)), right, 1e-3)


@pytest.mark.parametrize("name", ["objective", "fit", "crf.log_prob"])
def test_gradients_under_a_mesh_that_is_set(name):
    gradient = jax.grad(lambda x, y: (jax.tree.leaves(SHARDED[name](x, y))[0] ** 2).sum())
    right = gradient(X, Y)
    for mesh in map(mesh_of, ("automatic", "explicit 2-D")):
        with jax.set_mesh(mesh):
            assert_same(gradient(*split(mesh, X, Y)), right, 1e-3)


def stream_loss(shared, x, y):
    learner = online.adf()
    state = learner.init(KEY, bayes.normal_prior(6, scale=shared))
    return online.run(learner, state, x, y)[1].log_loss


def chain_loss(shared, x, y):
    # Only the first shard has scores extreme enough for the branch that works in logarithms.
    emissions = (x + 300 * (x == X[0, 0].astype(np.float32))).reshape(-1, 3, 2)
    return crf.log_prob(crf.Chain(emissions, shared * np.eye(2)), tags(y))


ON_SHARDS = {
    "fit": lambda shared, x, y: jlogit.fit(x, y, l2=shared).model.coef,
    "bayes.laplace": lambda shared, x, y: (
        bayes.laplace(bayes.normal_prior(6, scale=shared), x, y).posterior.loc
    ),
    "bayes.laplace, diagonal": lambda shared, x, y: (
        bayes.laplace(bayes.normal_prior(6, covariance="diagonal"), shared * x, y).posterior.loc
    ),
    "online.run": stream_loss,
    "crf.log_prob": chain_loss,
}


@pytest.mark.parametrize("name", ON_SHARDS)
def test_values_and_the_gradient_of_a_shared_argument_inside_shard_map(name):
    def with_gradient(function):
        def total(shared, x, y):
            result = function(shared, x, y)
            return (result**2).sum(), result

        return jax.jit(jax.grad(total, has_aux=True))

    mesh, rows = mesh_of("explicit"), jax.P("data")
    mapped = jax.shard_map(ON_SHARDS[name], mesh=mesh, out_specs=rows)
    shared = jax.device_put(1.5, jax.NamedSharding(mesh, jax.P()))
    got = with_gradient(mapped)(shared, *split(mesh, X, Y))
    shards = map(with_gradient(ON_SHARDS[name]), [1.5] * 4, np.split(X, 4), np.split(Y, 4))
    slopes, results = zip(*shards, strict=True)
    assert_same(got, (sum(slopes), np.concatenate(results)), 1e-3)


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_calibration_on_explicit_axes(strategy):
    curve = functools.partial(jlogit.metrics.calibration_curve, num_bins=3, strategy=strategy)
    probs = 1 / (1 + np.exp(X[:, 0]))
    assert_same(curve(*split(mesh_of("explicit"), probs, Y)), curve(probs, Y), 1e-6)


def test_vmap_over_an_explicit_axis():
    def decode(x):
        return crf.viterbi(chain(x))

    mesh = mesh_of("explicit")
    with jax.set_mesh(mesh):
        got = jax.vmap(decode)(*split(mesh, X))
    assert_same([np.asarray(part)[:, 0] for part in got], decode(X), 1e-5)
