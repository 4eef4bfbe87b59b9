import jax
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import jlogit
from jlogit import bayes, links, online
from jlogit.likelihoods import Bernoulli, _softmax_sites
from tests.cases import DX, DY, gaussian, newton

KEY, ADF = jax.random.key(0), online.adf()
X, Y = gaussian(200)
GRID = np.linspace(-12, 12, 20_001)


def run(x, y, learner=ADF, prior=None, **options):
    state = learner.init(KEY, prior or bayes.normal_prior(x.shape[1]))
    state, info = online.run(learner, state, x, y, **options)
    return learner.posterior(state), info


def start(learner, num_features):
    """The shapes of a first state, for which nothing is allocated."""
    return jax.eval_shape(learner.init, KEY, bayes.normal_prior(num_features))


def plain_filter(x, y, *, is_diagonal=False, drift=0.0, forgetting=0.0):
    """The textbook filter on the covariance, in float64 on a fine grid."""
    x = np.column_stack([x, np.ones(len(x))])
    identity = np.eye(x.shape[1])
    mean, covariance, losses = 0 * x[0], identity, []
    grid = GRID[::20]
    for row, label in zip(x, y, strict=True):
        sd = np.sqrt(row @ covariance @ row)
        mass = special.softmax(-(grid**2) / 2) * special.expit(
            (2 * label - 1) * (row @ mean + sd * grid)
        )
        losses.append(-np.log(mass.sum()))
        shift, gain = np.average(grid, weights=mass), covariance @ row / sd
        lost = (1 - np.average((grid - shift) ** 2, weights=mass)) * np.outer(gain, gain)
        covariance = covariance - (lost * identity if is_diagonal else lost)
        mean = np.sqrt(1 - forgetting) * (mean + shift * gain)
        covariance = (1 - forgetting) * covariance + (forgetting + drift) * identity
    return mean, covariance, np.array(losses)


def assert_matches(result, reference, tolerance=1e-4):
    (belief, info), (mean, covariance, losses) = result, reference
    assert_allclose(info.log_loss, losses, atol=tolerance)
    assert_allclose(belief.loc, mean, atol=tolerance)
    assert_allclose(belief.covariance, covariance, atol=tolerance)


@pytest.mark.optimised
def test_a_run_is_the_textbook_filter():
    assert_matches(run(X, Y), plain_filter(X, Y))


def test_single_rows_are_the_textbook_filter(compilations):
    state, info = ADF.update(ADF.init(KEY, bayes.normal_prior(3)), X[0], Y[0])
    losses = [info.log_loss]
    with compilations() as compiled:
        for row, label in zip(X[1:].tolist(), (2 * Y[1:] - 1).tolist(), strict=True):
            state, info = ADF.update(state, row, label)
            losses.append(info.log_loss)
    assert not compiled
    assert_allclose(losses, plain_filter(X, Y)[2], atol=1e-4)
    belief = ADF.posterior(state)
    assert_allclose(ADF.predict_proba(state, X[0]), bayes.predict_proba(belief, X[0]), rtol=1e-5)


@pytest.mark.parametrize("convert", [sparse.csr_array, sparse.csr_matrix])
def test_the_rows_of_a_sparse_matrix_one_at_a_time(convert):
    state, losses = ADF.init(KEY, bayes.normal_prior(3)), []
    for row, label in zip(convert(X[:5]), Y[:5], strict=True):
        state, info = ADF.update(state, row, label)
        losses.append(info.log_loss)
    assert_allclose(losses, plain_filter(X[:5], Y[:5])[2], atol=1e-4)


@pytest.mark.parametrize("rates", [{"drift": 0.02}, {"drift": 0.01, "forgetting": 0.05}])
def test_drift_and_forgetting(rates):
    assert_matches(run(X, Y, online.adf(**rates)), plain_filter(X, Y, **rates), 3e-4)


def test_intercept_only():
    state = ADF.init(KEY, bayes.normal_prior(0))
    for labels, exact in ((DY[:4], (-0.533538, 0.736983)), (DY[4:], (0, 0.592831))):
        state, _ = ADF.update(state, np.zeros((4, 0)), labels)
        belief = ADF.posterior(state)
        assert_allclose([belief.mean.intercept, belief.std.intercept], exact, atol=0.01)


def test_a_label_means_the_same_in_any_batch():
    y = np.where(np.arange(200) == 7, 0, 2 * Y - 1)
    with pytest.warns(online.StreamWarning, match=r"both -1 \(\d+ rows\) and 0 \(1 rows"):
        assert_matches(run(X, y), plain_filter(X, y > 0))
    state, losses = ADF.init(KEY, bayes.normal_prior(3)), []
    for row, label in zip(X[:20], y[:20], strict=True):
        state, info = ADF.update(state, row, label)
        losses.append(info.log_loss)
    assert_allclose(losses, plain_filter(X[:20], y[:20] > 0)[2], atol=1e-4)


def test_a_warning_counts_the_skipped_rows_of_each_cause():
    x, weight = X.copy(), np.ones(200)
    x[:10, 2], weight[:3], weight[3:5] = np.nan, 0, -1
    twos = Y[10:].sum()
    counts = (
        rf"{7 + twos} of 200 rows.* 2 had a negative.* 5 had a NaN.*x\[5, 2\].* {twos} had a bad"
    )
    with pytest.warns(online.StreamWarning, match=counts) as caught:
        run(x, Y + 1, sample_weight=weight)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("row", "label", "cause"),
    [(X[0], 2, "y is 2"), (X[0], None, "y is nan"), ([0, np.nan, 0], 1, r"x\[1\] is nan")],
)
def test_a_single_bad_row_warns(row, label, cause):
    with pytest.warns(online.StreamWarning, match=f"1 of 1 rows.*{cause}"):
        ADF.update(ADF.init(KEY, bayes.normal_prior(3)), row, label)


def test_a_column_of_unix_time():
    x = X * [86400, 1, 1] + [1.7e9, 0, 0]
    # The column is an intercept whose prior is 1.7e9 times too wide. A filter forgets such a prior
    # within 50 rows, and then loses what it would with a plain intercept.
    losses, plain = np.asarray(run(x, Y)[1].log_loss), plain_filter(X[:, 1:], Y)[2]
    assert losses[50:].sum() == pytest.approx(plain[50:].sum(), abs=1.5)


def test_an_empty_batch():
    belief, info = run(X[:0], Y[:0])
    assert info.log_loss.shape == (0,)
    assert_array_equal(belief.root, np.eye(4))


@pytest.mark.parametrize("name", ["logit", "probit"])
def test_a_site_has_the_exact_moments(name):
    link, log_cdf = (
        getattr(jlogit.links, name),
        {"logit": special.log_expit}.get(name, special.log_ndtr),
    )
    rows = [(0, 0.01, 1, 1), (3, 0.9, 0, 1), (-8, 1, 1, 1), (50, 30, 0, 1), (0, 2, 0.3, 2)]
    rows += [(0, 1.5, 0.3, 1000), (1, 0.1, 1, 5000), (0, 20, 1, 100)]
    mean, sd, y, weight = np.array(rows, np.float32).T
    sites = jax.jit(jax.vmap(Bernoulli(link).site))(mean, sd, y, weight)
    nodes = 2 * GRID[:, None]
    scores = mean + sd * nodes
    log_mass = weight * (y * log_cdf(scores) + (1 - y) * log_cdf(-scores)) - nodes**2 / 2
    mass = special.softmax(log_mass, 0)
    shift = (mass * nodes).sum(0)
    assert_allclose(sites.slope * sd, shift, rtol=3e-3)
    assert_allclose(sites.ratio, (mass * (nodes - shift) ** 2).sum(0), rtol=1e-2)


@pytest.mark.optimised
def test_softmax_on_two_classes_is_the_binary_filter():
    belief, info = run(X, Y, prior=bayes.normal_prior(3, scale=0.5**0.5, num_classes=2))
    mean, _, losses = plain_filter(X, Y)
    assert_allclose(np.diff(belief.loc.reshape(4, 2))[:, 0], mean, atol=1e-3)
    assert_allclose(info.log_loss, losses, atol=1e-3)


@pytest.mark.parametrize("x", [1e5 * X, X * [86400, 1, 1] + [1.7e9, 0, 0]])
def test_softmax_keeps_up_with_the_binary_filter_on_large_columns(x):
    _, info = run(x, Y, prior=bayes.normal_prior(3, scale=0.5**0.5, num_classes=2))
    assert_allclose(info.log_loss, run(x, Y)[1].log_loss, atol=0.1, rtol=0.05)


@pytest.mark.parametrize(("sd", "tolerance"), [(0.05, 0.01), (1, 0.1), (30, 0.15)])
def test_a_softmax_site_is_near_the_sampled_moments(sd, tolerance):
    rng = np.random.default_rng(0)
    mean, loadings = (
        max(sd, 1) * rng.normal(size=4) / 2,
        sd * (np.eye(4) + rng.normal(size=(4, 4)) / 4),
    )
    noise = rng.normal(size=(200_000, 4))
    noise = np.vstack([noise, -noise]) @ np.linalg.inv(np.linalg.cholesky(np.cov(noise.T))).T
    mass = special.softmax(mean + noise @ loadings.T, 1)[:, 2]
    slope, root = jax.jit(_softmax_sites.contests)(mean, loadings @ loadings.T, 2, np.float32(1))
    shift, change = np.average(noise, 0, mass), np.eye(4) - np.cov(noise.T, aweights=mass, ddof=0)
    ours = np.eye(4) - np.linalg.inv(np.eye(4) + (root @ loadings).T @ (root @ loadings))
    assert_allclose(slope @ loadings, shift, atol=tolerance * np.abs(shift).max())
    assert_allclose(ours, change, atol=2 * tolerance * np.abs(change).max())


def ragged():
    """Sparse rows, among them an empty one and a full one."""
    x = np.random.default_rng(0).normal(size=(200, 70)) / 3
    x[1:] *= np.random.default_rng(1).random((199, 70)) < 0.05
    x[5] = 0
    return x


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(np.asarray, marks=pytest.mark.optimised),
        sparse.csr_array,
        BCOO.fromdense,
        jlogit.as_sparse,
    ],
)
def test_the_diagonal_filter_on_each_kind_of_matrix(convert):
    x, rates = ragged(), {"drift": 0.01, "forgetting": 0.02}
    if convert is jlogit.as_sparse:
        # A full column away from zero is stored relative to an origin.
        x[:, 3] = 1 + X[:, 0] / 20
    given = convert(sparse.csr_array(x) if convert is jlogit.as_sparse else x)
    result = run(given, Y, online.adf(**rates), bayes.normal_prior(70, covariance="diagonal"))
    assert_matches(result, plain_filter(x, Y, is_diagonal=True, **rates), 3e-4)


def test_long_rows_of_a_converted_matrix_stay_whole():
    x = sparse.random_array((6, 700), density=0.1, rng=0)
    learner, y = online.adf(), np.arange(6) % 2
    state = learner.init(jax.random.key(0), bayes.normal_prior(700, covariance="diagonal"))
    got, right = (online.run(learner, state, m, y)[1].log_loss for m in (jlogit.as_sparse(x), x))
    np.testing.assert_allclose(got, right, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:skipped 1 of 200 rows.*NaN")
def test_sparse_rows_with_a_full_covariance_and_a_nan():
    x = np.where(np.arange(200)[:, None] == 9, np.nan, X * (X > 0))
    belief, info = run(sparse.coo_array(x), Y)
    assert np.flatnonzero(info.skipped).tolist() == [9]
    assert_allclose(belief.loc, run(x, Y)[0].loc, atol=1e-5)


@pytest.mark.optimised
def test_a_sparse_row_copies_no_array_of_all_weights():
    if jax.default_backend() != "cpu":
        pytest.skip("reads the CPU's compiled program")
    x = jlogit.as_sparse(sparse.eye_array(50, 99_990))
    state = ADF.init(KEY, bayes.normal_prior(99_990, covariance="diagonal"))
    text = jax.jit(online.run).lower(ADF, state, x, Y[:50]).compile().as_text()
    loops = text[: text.index("\nENTRY")]
    assert "f32[99991," in loops
    bodies = [part for part in loops.split("\n\n") if not part.startswith("%fused")]
    copies = [line for part in bodies for line in part.split("\n") if " copy(" in line]
    assert not [line for line in copies if "[99991" in line]


def test_gradient_descent_takes_the_stated_steps():
    weights, losses, longest = np.zeros(4), [], 4
    for row, label in zip(np.column_stack([X, np.ones(200)]), Y, strict=True):
        losses.append(np.logaddexp(0, row @ weights) - label * row @ weights)
        longest = max(longest, row @ row)
        weights += 0.5 * (label - special.expit(row @ weights)) * row / longest
    learner = online.gradient_descent(learning_rate=0.5, radius=2)
    assert_matches(run(X, Y, learner), (weights, np.zeros((4, 4)), losses))


def raw_streams():
    """Rows of three columns in their own units, with labels."""
    rng = np.random.default_rng(0)
    z, spike = rng.normal(size=(2000, 3)), 1000.0 * (np.arange(2000) == 0)
    y = rng.random(2000) < special.expit(z @ [1, -1, 0.5])
    late = np.where(np.arange(2000) < 1000, 0.5, z[:, 2])
    return {
        "spike": (np.column_stack([np.tile(DX, (250, 1)), spike, 0 * spike]), np.tile(DY, 250)),
        "age, income, year": (z * [12, 2e4, 9] + [45, 5e4, 2005], y),
        "tiny": (z / 1e6, y),
        "clock": (np.column_stack([z[:, :2], 1.7e9 + 60 * np.arange(2000)]), y),
        "outlier": (
            np.where((np.arange(2000) == y[500:].argmax() + 500)[:, None], [1e5, 0, 0], z),
            y,
        ),
        "constant at first": (np.column_stack([z[:, :2], late]), y),
    }


@pytest.mark.parametrize("name", raw_streams())
def test_gradient_descent_learns_raw_columns(name):
    x, y = raw_streams()[name]
    belief, info = run(x, y, online.gradient_descent())
    coef, intercept = newton(x, y, l2=1e-15)
    best, ours = x @ coef + intercept, np.asarray(belief.loc, float)
    assert info.log_loss.mean() < np.mean(np.logaddexp(0, best) - y * best) + 0.03
    assert np.abs(special.expit(x @ ours[:3] + ours[3]) - special.expit(best)).mean() < 0.06


def test_the_losses_of_gradient_descent_have_the_right_derivative():
    x, direction = X[:30] + 2, X[30:60]

    def total(x):
        return run(x, Y[:30], online.gradient_descent())[1].log_loss.sum()

    with jax.enable_x64():
        difference = float(total(x + 1e-6 * direction) - total(x - 1e-6 * direction)) / 2e-6
        assert (jax.grad(total)(x) * direction).sum() == pytest.approx(difference, rel=1e-5)


def test_gradient_descent_is_the_same_on_sparse_rows():
    x, prior = ragged(), bayes.normal_prior(70, num_classes=3)
    x[:, 3] = 2005 + 9 * X[:, 0]
    dense, packed = (run(m, Y, online.gradient_descent(), prior) for m in (x, sparse.csr_array(x)))
    assert_allclose(packed[1].log_loss, dense[1].log_loss, atol=1e-3)


@pytest.mark.optimised
@pytest.mark.parametrize("covariance", ["full", pytest.param("diagonal", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_float32_tracks_float64_over_a_million_rows(covariance, is_constant):
    x, y = (np.ones((10**6, 3)), np.ones(10**6)) if is_constant else gaussian(10**6)

    def total(dtype):
        prior = bayes.normal_prior(3, scale=dtype(1), covariance=covariance)
        belief, info = run(x.astype(np.float32), y, prior=prior)
        assert belief.loc.dtype == dtype
        return np.sum(np.asarray(info.log_loss), dtype=float)

    single = total(np.float32)
    with jax.enable_x64():
        assert single == pytest.approx(total(np.float64), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("learner", [ADF, online.svi(), online.guarded(online.adaptive())])
def test_scratch_memory_is_a_few_copies_of_the_stream(learner):
    state = learner.init(KEY, bayes.normal_prior(3))
    x, y = jax.ShapeDtypeStruct((10**6, 3), np.float32), jax.ShapeDtypeStruct((10**6,), np.float32)
    memory = jax.jit(online.run).lower(learner, state, x, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * memory.argument_size_in_bytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: online.run(online.adf, None, X, Y), "pass a learner"),
        (lambda: run(X, Y, batch_size=0), "at least 1"),
        (lambda: online.adf(drift=-1), "drift is -1"),
        (lambda: online.adf(forgetting=1), "forgetting is 1"),
        (lambda: online.gradient_descent(radius=0), "radius is 0"),
        (lambda: online.svi(window=-1), "window is -1"),
        (lambda: online.replay(capacity=1e3), "capacity is 1000.0"),
        (lambda: run(X, Y, online.replay(capacity=2**30)), "past the limit"),
        (lambda: start(online.replay(capacity=10**8), 10), "at most 20,648,881"),
        (lambda: start(online.smc(capacity=10**8), 10), "at most 20,648,881"),
        (lambda: start(online.smc(capacity=9, num_particles=2**20), 999), "num_particles=.*most"),
        (lambda: start(online.svi(window=10**6), 100), "window=.*at most"),
        (lambda: start(online.mixture([online.replay(capacity=10**7)] * 9), 10), "a state of"),
        (lambda: online.adaptive(scales=np.ones(10**5), drifts=np.ones(10**5)), "fewer scales"),
        (lambda: run(X, Y, online.smc(capacity=9, num_particles=9)), "too few"),
        (
            lambda: run(X, Y, online.svi(), bayes.normal_prior(3, covariance="diagonal")),
            "online.adf",
        ),
        (
            lambda: run(X, Y, online.guarded(ADF), bayes.normal_prior(3, link=links.probit)),
            "binary logit and the softmax.*probit",
        ),
        (lambda: online.mixture([]), "empty"),
        (lambda: online.mixture([ADF, ADF], weights=[1, 0]), "positive number"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_capacity_that_a_refusal_offers_is_accepted():
    assert start(online.replay(capacity=20_648_881), 10).history.x.shape == (20_648_881, 10)


def test_a_missing_value_in_a_nullable_column_skips_its_row():
    frame = pd.DataFrame(X).astype("Float64")
    frame.iloc[4, 1] = pd.NA
    with pytest.warns(online.StreamWarning, match=r"x\[4, 1\] is nan"):
        belief, info = run(frame, Y)
    assert_array_equal(np.flatnonzero(info.skipped), [4])
    right, _ = run(X, Y, sample_weight=np.arange(len(X)) != 4)
    assert_allclose(belief.mean.coef, right.mean.coef, atol=1e-6)
