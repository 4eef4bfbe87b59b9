"""Kernel logistic regression against the dual problem in float64, and its feature maps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, sparse, special
from sklearn.metrics.pairwise import rbf_kernel

import jlogit
from jlogit import bayes, online
from jlogit.expfam import kernels

KEY, RNG, ROWS = jax.random.key(0), np.random.default_rng(0), 150
X, NEW = RNG.normal(size=(2, ROWS, 2))
X[-10:] = X[:10]
Y = (RNG.random(ROWS) < special.expit(4 * X[:, 0] * X[:, 1])).astype(int)
ONES, KERNEL = np.ones(ROWS), kernels.RBF(0.5)


def dual_fit(y, num_classes, *, weight=ONES, l2=1.0, length_scale=0.5):
    """The objective, and the probabilities of NEW. A binary model's first score is zero."""
    gamma = 0.5 / length_scale**2
    values, vectors = np.linalg.eigh(rbf_kernel(X, gamma=gamma))
    basis = vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])
    design, new = (np.c_[rbf_kernel(rows, X, gamma=gamma) @ basis, ONES] for rows in (X, NEW))
    shape, target = (design.shape[1], num_classes or 1), np.eye(num_classes or 2)[y]

    def log_proba(rows, params):
        return special.log_softmax(np.c_[np.zeros((ROWS, int(not num_classes))), rows @ params], 1)

    def loss(flat):
        params = flat.reshape(shape)
        log_p, penalised = log_proba(design, params), np.r_[params[:-1], 0 * params[-1:]]
        slope = design.T @ (weight[:, None] * (np.exp(log_p) - target))[:, -shape[1] :]
        value = -weight @ (log_p * target).sum(1) + l2 / 2 * (penalised**2).sum()
        return value, (slope + l2 * penalised).ravel()

    best = optimize.minimize(loss, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", tol=1e-14)
    probs = np.exp(log_proba(new, best.x.reshape(shape)))
    return best.fun, probs if num_classes else probs[:, 1]


def fit(kernel=KERNEL, x=X, y=Y, sample_weight=ONES, **options):
    return kernels.fit(kernel, x, y, sample_weight=sample_weight, **options)


@pytest.mark.parametrize(("length_scale", "l2"), [(0.05, 1), (0.5, 1), (0.5, 0.02), (5, 0.02)])
def test_the_exact_fit_solves_the_dual_problem(length_scale, l2):
    objective, probs = dual_fit(Y, None, l2=l2, length_scale=length_scale)
    result = fit(kernels.RBF(length_scale), l2=l2)
    assert result.converged
    np.testing.assert_allclose(result.objective, objective, rtol=1e-4)
    np.testing.assert_allclose(kernels.predict_proba(result.model, NEW), probs, atol=2e-3)


def test_a_weighted_softmax_fit_solves_the_dual_problem():
    y, weight = Y + (X[:, 0] > 0), np.arange(ROWS) % 3.0
    objective, probs = dual_fit(y, 3, weight=weight)
    result = fit(y=y, num_classes=3, sample_weight=weight)
    np.testing.assert_allclose(result.objective, objective, rtol=1e-4)
    np.testing.assert_allclose(kernels.predict_proba(result.model, NEW), probs, atol=1e-3)


def test_the_predictions_agree_with_each_other():
    model = fit().model
    scores = np.asarray(kernels.scores(model, NEW))
    np.testing.assert_allclose(jlogit.scores(model.linear, model.features(NEW)), scores, atol=1e-5)
    np.testing.assert_array_equal(kernels.predict(model, NEW), scores > 0)
    for got, right in [
        (kernels.predict_log_proba(model, NEW), special.log_expit(scores)),
        (kernels.log_likelihood(model, NEW, Y), special.log_expit(scores * (2 * Y - 1))),
        (kernels.scores(model, NEW[0].tolist()), scores[0]),
        (kernels.scores(model, NEW[:0]), scores[:0]),
    ]:
        np.testing.assert_allclose(got, right, atol=1e-5)


def test_unix_times_keep_their_digits_beside_padding():
    weight, times = np.r_[ONES[:-20], np.zeros(20)], 1.7e9 + 60 * X
    times[-20:] = 0
    model = fit(kernels.RBF(30), times, sample_weight=weight).model
    right = dual_fit(Y, None, weight=weight)[1]
    np.testing.assert_allclose(kernels.predict_proba(model, 1.7e9 + 60 * NEW), right, atol=1e-3)


def test_gram_matrices_in_blocks_keep_their_digits_over_a_wide_range():
    x = np.arange(2100.0)[:, None] * 8
    right = np.exp(-0.5 * ((x - x.T) / 10) ** 2)
    np.testing.assert_allclose(kernels.gram(kernels.RBF(10), x), right, atol=1e-6)


def test_a_second_fit_does_not_compile(compilations):
    kernels.predict_proba(fit().model, NEW)
    with compilations() as events:
        kernels.predict_proba(fit(kernels.RBF(2), NEW, l2=3).model, X)
    assert not events


def test_the_gradient_in_the_length_scale_matches_differences_in_float64():
    def held_out(length_scale):
        return kernels.predict_proba(fit(kernels.RBF(length_scale)).model, NEW) @ NEW.prod(1)

    below, above = (dual_fit(Y, None, length_scale=s)[1] @ NEW.prod(1) for s in (0.999, 1.001))
    np.testing.assert_allclose(jax.grad(held_out)(1.0), (above - below) / 0.002, rtol=5e-3)


@pytest.mark.parametrize(
    ("make", "error"), [(kernels.nystrom, 1e-4), (kernels.random_fourier, 0.05)]
)
def test_inner_products_of_features_approach_the_kernel(make, error):
    features = make(KEY, kernels.RBF([0.5, 2.0]), X, 8000)
    right = rbf_kernel(X / [0.5, 2], gamma=0.5)
    np.testing.assert_allclose(np.inner(features(X), features(X)), right, atol=error)


@pytest.mark.parametrize("make", [kernels.nystrom, kernels.random_fourier])
def test_features_serve_batch_bayesian_and_online_learners(make):
    features = make(KEY, kernels.RBF(), X, 60)
    probs = kernels.predict_proba(fit(features).model, NEW)
    assert np.abs(probs - dual_fit(Y, None, length_scale=1)[1]).mean() < 0.04

    prior, learner = bayes.normal_prior(features.num_features), online.adf()
    state = online.run(learner, learner.init(KEY, prior), features(X), Y)[0]
    assert np.abs(bayes.predict_proba(learner.posterior(state), features(NEW)) - probs).max() < 0.1


def test_fourier_features_of_float32_rows_do_not_depend_on_their_offset():
    x = np.float32(np.round(16 * X) / 16)
    near, far = (kernels.random_fourier(KEY, KERNEL, rows, 60)(rows) for rows in (x, x + 1e6))
    np.testing.assert_allclose(far @ far.T, near @ near.T, atol=1e-5)


def test_landmarks_are_distinct_rows_of_positive_weight():
    weight = np.arange(ROWS) < 40
    features = kernels.nystrom(KEY, kernels.RBF(0.01), X, 60, sample_weight=weight)
    landmarks = np.asarray(features.landmarks)[np.asarray(features.used), 0]
    np.testing.assert_allclose(np.sort(landmarks), np.sort(X[:40, 0]), rtol=1e-6)


def newton_on_the_dual(length_scale, l2, new):
    """The probabilities of `new`, from the whole Gram matrix in float64."""
    gram, across = (rbf_kernel(rows, X, gamma=0.5 / length_scale**2) for rows in (X, new))
    duals, intercept = np.zeros(ROWS), 0.0
    for _ in range(60):
        p = special.expit(gram @ duals + intercept)
        slope = (p * (1 - p))[:, None] * np.c_[gram, ONES] + l2 * np.eye(ROWS, ROWS + 1)
        step = np.linalg.solve(np.r_[slope, [[*ONES, 0]]], np.r_[Y - p - l2 * duals, -duals.sum()])
        duals, intercept = duals + step[:-1] / 2, intercept + step[-1] / 2
    return special.expit(across @ duals + intercept)


@pytest.mark.parametrize("length_scale", [1, 3])
@pytest.mark.parametrize(
    ("l2", "dtype"), [(1e-2, "f4"), (1e-3, "f4"), (1e-1, "f8"), (1e-3, "f8"), (1e-5, "f8")]
)
def test_a_weak_penalty_is_accurate_beyond_the_training_rows(length_scale, l2, dtype):
    model = fit(kernels.RBF(length_scale), X.astype(dtype), l2=l2).model
    probs = kernels.predict_proba(model, 2 * NEW.astype(dtype))
    error = 2e-6 / l2 if dtype == "f4" else 1e-4
    np.testing.assert_allclose(probs, newton_on_the_dual(length_scale, l2, 2 * NEW), atol=error)
    assert l2 == 1e-3 or model.needs_float64 == (l2 == 1e-5)


@pytest.mark.parametrize(("length_scale", "l2"), [(1, 1e-4), (3, 1e-6), (1e4, 1e-9)])
def test_a_penalty_too_small_for_float32_is_reported(length_scale, l2):
    with pytest.warns(jlogit.ConvergenceWarning, match="raise l2 or use float64"):
        result = fit(kernels.RBF(length_scale), np.float32(X), l2=l2)
    assert result.status == jlogit.Status.IMPRECISE
    assert -kernels.log_likelihood(result.model, X, Y).sum() < 1.01 * result.objective


class Distance(kernels.Kernel):
    def pair(self, u, v):
        return 1 + jnp.abs(u - v).sum()


BAD = np.where(np.arange(ROWS)[:, None] == 3, np.inf, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(x=BAD), r"x\[3, 0\] is inf"),
        (lambda: kernels.predict(fit().model, BAD), r"x\[3, 0\] is inf"),
        (lambda: kernels.gram(KERNEL, X, BAD), r"z\[3, 0\] is inf"),
        (lambda: kernels.predict(fit().model, X[:, :1]), "1 columns"),
        (lambda: kernels.predict(fit(), X), "pass fit.model"),
        (lambda: fit(x=sparse.csr_array(X)), "toarray"),
        (lambda: fit(y=Y + 1), "bad label"),
        (lambda: fit(l2=0), r"l2 is .*\(0, inf\)"),
        (lambda: fit(sample_weight=0 * ONES), "every sample_weight is zero"),
        (lambda: fit("rbf"), "pass a Kernel"),
        (lambda: fit(kernels.RBF([1, 0])), r"length_scale\[1\] is 0"),
        (lambda: fit(kernels.RBF([1, 1, 1])), "one per feature"),
        (lambda: fit(Distance()), "positive definite"),
        (lambda: kernels.random_fourier(KEY, Distance(), X, 4), "use kernels.nystrom"),
        (lambda: kernels.random_fourier(KEY, KERNEL, X, 5), "even"),
        (lambda: kernels.nystrom(KEY, KERNEL, X, 0), "integer of at least 1"),
        (lambda: kernels.fit(KERNEL, np.ones((10_001, 1)), np.ones(10_001)), "kernels.nystrom"),
        (lambda: kernels.gram(KERNEL, np.ones((10**6, 1))), "kernels.nystrom"),
        (lambda: kernels.random_fourier(KEY, KERNEL, X, 10**12), "lower num_features"),
        (lambda: kernels.nystrom(KEY, KERNEL, np.ones((10_001, 1)), 10_001), "random_fourier"),
        (
            lambda: kernels.random_fourier(KEY, kernels.RBF([0.5, 2.0]), X, 8000)(
                np.ones((500_001, 2))
            ),
            "jlogit.online",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_under_a_trace_only_the_bad_row_is_nan():
    probs = jax.jit(kernels.predict_proba)(fit().model, BAD)
    assert np.flatnonzero(np.isnan(probs)).tolist() == [3]


def test_a_subclass_of_a_built_in_kernel_keeps_its_own_values():
    class Scaled(kernels.RBF):
        height: float = 1.0

        def pair(self, u, v):
            return self.height * super().pair(u, v)

    assert kernels.gram(Scaled(2.0, 3.0), [[0.0]], [[2.0]]) == pytest.approx(3 * np.exp(-0.5))
