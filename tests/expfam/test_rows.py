"""What every call owes its rows: padding is ignored, and columns are known by name."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jlogit
from jlogit import crf, expfam, likelihoods
from jlogit.expfam import bregman, kernels

pd = pytest.importorskip("pandas")

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
Y = np.arange(24) % 2
X = (1.0 + RNG.poisson(2 + 3 * Y[:, None], (24, 2))).astype(np.float32)
WEIGHT = np.float32(1 + np.arange(24) % 3)
MODEL = jlogit.Logistic(np.float32([0.5, -0.4]), np.float32(0.1))
NAMES = ("age", "dose")
FRAME = pd.DataFrame(X, columns=NAMES)
NAMED = dataclasses.replace(MODEL, feature_names=NAMES)

JUNK = np.float32([[np.nan, 1], [np.inf, -np.inf], [1e30, 3e38], [-1, 0.5], [0, 0]])
PADDED = (
    np.vstack([JUNK, X]),
    np.append([-100, np.nan, -1, 7, 0], Y),
    np.append(np.zeros(len(JUNK), np.float32), WEIGHT),
)


def classify(family, **options):
    return lambda x, y, w: expfam.fit(family, x, y, sample_weight=w, **options).natural


def cluster(family):
    def call(x, y, weight):
        options = {"num_classes": 2, "sample_weight": weight, "max_steps": 3}
        return expfam.fit_mixture(KEY, family, x, y, **options).objective

    return call


def smooth(kernel, sign=1):
    def call(x, y, weight):
        return kernels.scores(
            kernels.fit(kernel, sign * x, y, sample_weight=weight).model, sign * X
        )

    return call


def approximate(x, y, weight):
    features = kernels.nystrom(KEY, kernels.RBF(0.7), x, 24, sample_weight=weight)
    return smooth(features)(x, y, weight)


def shift(x, y, weight):
    offset = jnp.where(weight == 0, np.nan, 0.5)
    return expfam.fit_prior_shift(
        MODEL, x, [1, 1], sample_weight=weight, offset=offset
    ).class_priors


def over_chains(x, y, weight):
    chain = crf.Chain(x[:, None], np.zeros((2, 2), np.float32))
    return expfam.from_chain(chain, weight).input_log_probs[-24:]


WEIGHTED = {
    "gaussian": classify(expfam.Gaussian("per_class")),
    "gamma": classify(expfam.Gamma(), num_classes=2),
    "mixture": cluster(expfam.Gaussian("diagonal")),
    "kernel": smooth(kernels.LaplaceTransform(expfam.Exponential()), -1),
    "nystrom": approximate,
    "prior shift": shift,
    "sample": lambda x, y, w: expfam.from_logistic(MODEL, expfam.weighted_sample(x, w)).means,
    "chains": over_chains,
    "information": lambda x, y, w: bregman.information(bregman.burg_entropy, x, weights=w),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_a_row_of_weight_zero_changes_no_value(name):
    call = WEIGHTED[name]
    np.testing.assert_allclose(call(*PADDED), call(X, Y, WEIGHT), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("kernel", "nystrom", "mixture")))
        for name in WEIGHTED
    ],
)
def test_a_row_of_weight_zero_changes_no_gradient(name):
    gradients = jax.jit(jax.grad(lambda *rows: WEIGHTED[name](*rows).ravel()[0], (0, 2)))
    in_x, in_weight = gradients(*PADDED)
    tidy = (np.where(PADDED[2][:, None] == 0, X[0], PADDED[0]), np.append(Y[:5], Y) * 1.0)
    right_x, right_weight = gradients(*tidy, PADDED[2])
    assert not in_x[:5].any()
    assert np.isfinite(in_x).all()
    assert np.isfinite(in_weight).all()
    np.testing.assert_allclose(in_x, right_x, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(in_weight[5:], right_weight[5:], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("call", [classify(expfam.Poisson()), cluster(expfam.Poisson()), shift])
def test_a_sparse_row_of_weight_zero_changes_nothing(call):
    found = call(sparse.csr_array(PADDED[0]), *PADDED[1:])
    np.testing.assert_allclose(found, call(X, Y, WEIGHT), rtol=1e-4)


def test_overlapping_blocks_count_each_row_once():
    x, y = RNG.poisson(3, (20_011, 1)).astype(np.float32), np.arange(20_011) % 2
    joint = expfam.fit(expfam.Poisson(), x, y)
    assert expfam.statistics(expfam.Poisson(), x, y).weights.tolist() == [10_006, 10_005]
    np.testing.assert_allclose(joint.means[:, 0], [x[y == k].mean() for k in (0, 1)], 1e-5)
    found = expfam.log_prob(joint, x, y)
    np.testing.assert_allclose(found[-24:], expfam.log_prob(joint, x[-24:], y[-24:]), 1e-5)


def test_an_error_names_the_row_that_counts():
    x = PADDED[0].copy()
    x[9, 1] = np.nan
    for name in "gaussian", "mixture", "kernel", "prior shift", "sample":
        with pytest.raises(ValueError, match=r"x\[9, 1\] is nan"):
            WEIGHTED[name](x, *PADDED[1:])


def fit(x=FRAME):
    return expfam.fit(expfam.Gaussian(), x, Y)


def mixture(x=FRAME, **options):
    return expfam.fit_mixture(KEY, expfam.Gaussian(), x, Y, num_classes=2, **options).model


def hmm(x=FRAME):
    return expfam.fit_hmm(expfam.Gaussian(), x, Y, num_states=2)


def statistics(x=FRAME, y=Y):
    return expfam.statistics(expfam.Gaussian(), x, y)


def fourier(x=FRAME):
    return kernels.random_fourier(KEY, kernels.RBF(), x, 4)


ON_FRAMES = {
    "joint": lambda x: expfam.predict_proba(fit(), x),
    "features": lambda x: expfam.features(fit(), x),
    "member": lambda x: expfam.log_prob(fit().member(0), x),
    "members": lambda x: expfam.mixture([fit().member(0), fit(x).member(1)]),
    "merge": lambda x: expfam.merge(statistics(), statistics(X), statistics(x)),
    "merged": lambda x: expfam.predict(
        expfam.estimate(expfam.merge(statistics(X), statistics())), x
    ),
    "mixture": lambda x: expfam.log_prob(mixture(), x),
    "init": lambda x: mixture(x, init=fit()),
    "hmm": lambda x: expfam.to_chain(hmm(), x),
    "to_logistic": lambda x: jlogit.predict_proba(expfam.to_logistic(fit()), x),
    "model's": lambda x: expfam.predict(expfam.from_logistic(NAMED, fit(X)), x),
    "base's": lambda x: expfam.predict(expfam.from_logistic(MODEL, FRAME), x),
    "model and base": lambda x: expfam.from_logistic(NAMED, x),
    "prior shift": lambda x: expfam.fit_prior_shift(NAMED, x, [1, 1]),
    "estimated": lambda x: jlogit.scores(expfam.fit_prior_shift(NAMED, X, [1, 1]).model, x),
    "shifted": lambda x: jlogit.scores(expfam.shift_priors(NAMED, [1, 1], [1, 2]), x),
    "kernel": lambda x: kernels.predict(kernels.fit(kernels.RBF(), FRAME, Y).model, x),
    "nystrom": lambda x: kernels.nystrom(KEY, kernels.RBF(), FRAME, 24)(x),
    "fourier": lambda x: fourier()(x),
    "gram": lambda x: kernels.gram(kernels.RBF(), x, FRAME),
}


@pytest.mark.parametrize("name", ON_FRAMES)
def test_swapped_columns_and_integer_categories_are_refused(name):
    call = ON_FRAMES[name]
    call(FRAME), call(X)
    with pytest.raises(ValueError, match="'dose', 'age'"):
        call(FRAME[["dose", "age"]])
    with pytest.raises(ValueError, match="categorical column 'dose'"):
        call(FRAME.astype(int).astype({"dose": "category"}))


def test_a_logistic_model_has_names_only_for_features_that_are_columns():
    swapped = expfam.Product([expfam.Poisson(), expfam.Exponential()], [1, 0])
    assert expfam.to_logistic(expfam.fit(swapped, FRAME, Y)).feature_names == ("dose", "age")
    quadratic = expfam.fit(expfam.Gaussian("diagonal"), FRAME, Y)
    assert expfam.to_logistic(quadratic).feature_names is None


def test_batches_may_not_mix_the_two_codings_of_a_negative():
    signed, plain, ones = (statistics(X, y) for y in (2 * Y - 1, Y, 0 * Y + 1))
    expfam.estimate(expfam.merge(signed, ones, signed))
    with pytest.raises(ValueError, match="mixes -1 with 0"):
        statistics(X, np.append(-1, Y[1:]))
    with pytest.raises(ValueError, match="mixes -1 with 0"):
        expfam.merge(expfam.merge(ones, signed), plain)
    assert np.isnan(jax.jit(expfam.merge)(signed, ones, plain).weights).all()


@pytest.mark.parametrize(
    "model",
    [
        jlogit.Logistic(np.ones(2), 0.0, np.array([0.0, 1.0])),
        jlogit.Logistic(np.ones(2), 0.0, likelihood=likelihoods.from_log_prob(jnp.multiply)),
    ],
)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("from_logistic", (X,)),
        ("from_crf", (np.eye(3), X)),
        ("shift_priors", ([1, 1, 1], [1, 2, 3])),
        ("fit_prior_shift", (X, [1, 1, 1])),
    ],
)
def test_other_likelihoods_are_refused_by_name(model, name, arguments):
    with pytest.raises(ValueError, match=f"{name} takes .* not (Ordinal|from_log_prob)"):
        getattr(expfam, name)(model, *arguments)


def test_results_share_one_protocol():
    with pytest.warns(jlogit.ConvergenceWarning, match="raise max_steps") as caught:
        stopped = expfam.fit_mixture(KEY, expfam.Poisson(), X, num_classes=2, max_steps=1)
    assert (stopped.status, stopped.converged) == (jlogit.Status.MAX_STEPS, False)
    assert (str(caught[0].message), caught[0].filename) == (stopped.explain(), __file__)
    for result in expfam.fit_prior_shift(MODEL, X, [1, 1]), kernels.fit(kernels.RBF(), X, Y):
        assert result.status == jlogit.Status.CONVERGED
        assert result.explain().startswith("converged in")


def test_keys_and_shapes_get_the_same_errors_everywhere():
    chain = crf.Chain(np.zeros((1, 3, 2)), np.eye(2))
    samplers = [
        lambda key, shape: crf.sample(key, chain, shape),
        lambda key, shape: expfam.sample(key, fit(), shape),
        lambda key, shape: expfam.sample_sequences(key, hmm(), 3, shape),
        expfam.from_chain(chain).sample,
    ]
    for sample in samplers:
        with pytest.raises(ValueError, match=r"shape is 2\.5; give the number of draws"):
            sample(KEY, 2.5)
    for call in (
        *samplers,
        lambda key, count: expfam.fit_mixture(key, expfam.Poisson(), X, num_classes=count),
        lambda key, count: expfam.fit_hmm_em(key, expfam.Poisson(), X, num_states=count),
        lambda key, count: kernels.nystrom(key, kernels.RBF(), X, count),
        lambda key, count: kernels.random_fourier(key, kernels.RBF(), X, count),
    ):
        with pytest.raises(ValueError, match="pass a key such as"):
            call(0, 2)
