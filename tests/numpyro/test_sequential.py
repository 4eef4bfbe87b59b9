"""`SequentialSVI` against conjugate answers, NUTS and `bayes.svi`."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from numpy.testing import assert_allclose
from numpyro import distributions as dist
from numpyro import handlers, infer
from numpyro.infer import autoguide
from scipy import special, stats

import jlogit
from evaluation import references
from jlogit import bayes, online
from jlogit import numpyro as jn
from jlogit._numpyro import sequential

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(2000, 8))
Y = 1.0 * (RNG.random(2000) < special.expit(X @ RNG.normal(size=8) + 0.3))
NOISE = RNG.normal(size=2000)
COLUMNS = np.c_[X[:, 0], X[:, 0] + X[:, 1]]
TARGETS = COLUMNS @ [1, -2] + NOISE


def batches(count, *arrays):
    return list(zip(*(np.split(values, count) for values in arrays), strict=True))


def learned(svi, stream, **options):
    state = svi.init(KEY, *stream[0], **options)
    for batch in stream:
        state, info = svi.update(state, *batch, **options)
        assert info.converged
    return state


def assert_near(found, expected, in_sds, share):
    """Both are a mean and a standard deviation."""
    assert np.abs((np.asarray(found[0]) - expected[0]) / expected[1]).max() < in_sds
    assert_allclose(found[1], expected[1], rtol=share)


def moments(state):
    root = np.asarray(state.root, float)
    return state.loc, root if root.ndim == 1 else np.linalg.norm(root, axis=1)


def of_draws(draws):
    return np.mean(np.asarray(draws, float), 0), np.std(np.asarray(draws, float), 0)


def logistic(x, y):
    coef = numpyro.sample("coef", dist.Normal(jnp.zeros(x.shape[1])).to_event(1))
    intercept = numpyro.sample("intercept", dist.Normal())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", jn.Labels(x @ coef + intercept), obs=y)


def linear(x, y, *, noise=1.0):
    with numpyro.plate("features", x.shape[1]):
        coef = numpyro.sample("coef", dist.Normal())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ coef, noise), obs=y)


def conjugate(x, y, weight=1.0):
    """The mean and the precision of `linear`."""
    precision = np.eye(x.shape[1]) + (x.T * weight) @ x
    return np.linalg.solve(precision, (x.T * weight) @ y), precision


def chained(stream):
    belief = bayes.normal_prior(8)
    for batch in stream:
        belief = bayes.svi(KEY, belief, *batch).posterior
    return belief.loc, np.sqrt(np.diag(belief.covariance))


@pytest.mark.parametrize("scales", [1, [1e4, 1e-2, 1, 30, 1, 1, 1e3, 1]], ids=["standard", "raw"])
def test_the_logistic_model_follows_chained_svi(scales):
    stream = batches(20, X * scales + np.equal(scales, 30) * 2000, Y)
    found = moments(learned(jn.SequentialSVI(logistic), stream))
    assert_near(found, chained(stream), 0.05, 0.02)
    if scales == 1:
        assert_near(found, references.exact_bayes(X, Y)[1:], 0.25, 0.06)


def test_an_unknown_scale_in_any_units_agrees_with_nuts():
    def model(x, y):
        coef = numpyro.sample("coef", dist.Normal(jnp.zeros(2), 1e4).to_event(1))
        numpyro.sample("y", dist.Normal(x @ coef, numpyro.sample("sd", dist.HalfCauchy())), obs=y)

    sampler = infer.MCMC(infer.NUTS(model), num_warmup=300, num_samples=1500, progress_bar=False)
    sampler.run(KEY, COLUMNS, TARGETS)
    svi = jn.SequentialSVI(model)
    # The priors are nearly flat, so the posterior scales with the data.
    for unit in (1, 1e3, 1e-3):
        draws = svi.sample(KEY, learned(svi, batches(20, COLUMNS, unit * TARGETS)), 4000)
        for name, exact in sampler.get_samples().items():
            assert_near(of_draws(draws[name] / unit), of_draws(exact), 0.25, 0.1)


def test_constrained_sites_match_their_conjugate_posteriors():
    def model(labels, counts, *, top):
        shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        # No row bears on this site, whose support depends on another and on an argument.
        numpyro.sample("part", dist.Uniform(0, top * rate))
        numpyro.sample("labels", dist.Categorical(shares), obs=labels)
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)

    labels, counts = np.digitize(NOISE[:500], [-1, 0]), (X[:500] > 0).sum(1)
    svi, stream = jn.SequentialSVI(model), batches(5, labels, counts)
    fresh = svi.sample(KEY, svi.init(KEY, *stream[0], top=10.0), 4000)
    assert_near(of_draws(fresh["rate"]), (2, np.sqrt(2)), 0.1, 0.1)
    state = learned(svi, stream, top=10.0)
    draws = svi.sample(KEY, state, 4000)
    shares, rate = (
        stats.dirichlet(1 + np.bincount(labels)),
        stats.gamma(2 + counts.sum(), 0, 1 / 501),
    )
    assert_near(of_draws(draws["shares"]), (shares.mean(), np.sqrt(shares.var())), 0.15, 0.07)
    assert_near(of_draws(draws["rate"]), (rate.mean(), rate.std()), 0.15, 0.07)
    assert_near(of_draws(draws["part"] / draws["rate"]), (5, 10 / np.sqrt(12)), 0.1, 0.07)
    with pytest.raises(ValueError, match="support of the site 'part'"):
        svi.update(state, *stream[0], top=20.0)


def test_local_latents_are_integrated_out_whatever_the_batchs_size():
    def model(y, mask):
        top = numpyro.sample("top", dist.Normal(0, 3))
        mean = numpyro.sample("mean", dist.Normal(top, 4))
        with numpyro.plate("rows", len(y)), handlers.mask(mask=mask):
            numpyro.sample("y", dist.Normal(numpyro.sample("own", dist.Normal(mean, 1)), 2), obs=y)

    y, mask = 3 + np.sqrt(5) * NOISE[:130], np.arange(130) % 10 > 0
    stream = list(zip(np.split(y, [50, 80]), np.split(mask, [50, 80]), strict=True))
    state = learned(jn.SequentialSVI(model), stream)
    assert (state.sites, state.local) == ((("top", ()), ("mean", ())), ("own",))
    covariance = np.linalg.inv(np.linalg.inv([[9, 9], [9, 25]]) + np.diag([0, mask.sum() / 5]))
    exact = covariance[1] * y[mask].sum() / 5, np.sqrt(np.diag(covariance))
    assert_near(moments(state), exact, 0.05, 0.03)


def test_an_imputed_value_takes_no_prior_from_its_masked_site():
    def model(x, y):
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        with numpyro.plate("rows", len(x)):
            filler = numpyro.sample("filler", dist.Normal().mask(False))
            x = numpyro.sample("x", dist.Normal(mean), obs=jnp.where(jnp.isnan(x), filler, x))
            numpyro.sample("y", dist.Normal(x), obs=y)

    x, is_missing = 5 + NOISE[:60], np.arange(60) % 2 == 0
    y = x + X[:60, 0]
    state = learned(jn.SequentialSVI(model), batches(2, np.where(is_missing, np.nan, x), y))
    precision = 0.01 + 30 + 30 / 2
    exact = np.where(is_missing, y / 2, x).sum() / precision, precision**-0.5
    assert_near(moments(state), exact, 0.05, 0.03)


def test_a_latent_is_local_if_an_int_gives_its_rows():
    def model(y, size):
        own = dist.Normal(numpyro.sample("mean", dist.Normal())).expand([size])
        numpyro.sample("y", dist.Normal(numpyro.sample("own", own)), obs=y)

    assert jn.SequentialSVI(model).init(KEY, NOISE[:9], 9).local == ("own",)


def test_which_sites_are_local():
    def model(y, size):
        with numpyro.plate("columns", 3):
            shared = numpyro.sample("shared", dist.Normal())
            with numpyro.plate("rows", size or len(y)):
                numpyro.sample(
                    "y", dist.Normal(shared + numpyro.sample("own", dist.Normal())), obs=y
                )

    y = jax.ShapeDtypeStruct((3, 3), jnp.float32)
    for size in (None, 3):
        assert jn.SequentialSVI(model).init(KEY, y, size).local == ("own",)
    assert jn.SequentialSVI(model, local=()).init(KEY, y, 3).loc.shape == (12,)


@pytest.mark.parametrize("forgetting", [0, 0.3, 1])
def test_forgetting_discounts_each_batch_geometrically(forgetting):
    svi = jn.SequentialSVI(linear, forgetting=forgetting)
    state = learned(svi, batches(20, COLUMNS, TARGETS), noise=2.0)
    weight = np.repeat((1 - forgetting) ** np.arange(20)[::-1], 100) / 4
    mean, precision = conjugate(COLUMNS, TARGETS, weight)
    root = np.asarray(state.root)
    assert_allclose(root.T @ precision @ root, np.eye(2), atol=0.02)
    assert_allclose(np.linalg.solve(root, state.loc - mean), 0, atol=0.03)
    # The evidence of one more batch is its probability under the discounted belief.
    mean, precision = conjugate(COLUMNS, TARGETS, (1 - forgetting) * weight)
    x, y = COLUMNS[:100], TARGETS[:100]
    exact = stats.multivariate_normal(
        x @ mean, x @ np.linalg.solve(precision, x.T) + 4 * np.eye(100)
    )
    _, info = svi.update(state, x, y, noise=2.0)
    assert info.log_evidence == pytest.approx(exact.logpdf(y), abs=0.03)


def test_the_evidence_of_the_batches_adds_up_to_that_of_all_rows():
    svi, stream, total = jn.SequentialSVI(linear), batches(20, COLUMNS, TARGETS)[:3], 0
    state = svi.init(KEY, *stream[0], noise=1.0)
    for batch in stream:
        state, info = svi.update(state, *batch, noise=1.0)
        total += info.log_evidence
    x, y = COLUMNS[:300], TARGETS[:300]
    exact = stats.multivariate_normal(cov=x @ x.T + np.eye(300)).logpdf(y)
    assert total == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize("dense_up_to", [512, 0], ids=["narrow", "wide"])
def test_a_diagonal_guide_keeps_each_precision(dense_up_to, monkeypatch):
    monkeypatch.setattr(sequential, "_ALWAYS_DENSE", dense_up_to)
    # A model of its own keeps the two cases from sharing a program.
    svi = jn.SequentialSVI(functools.partial(linear), autoguide.AutoNormal)
    mean, precisions = np.zeros(2), np.ones(2)
    for x, y in (stream := batches(4, COLUMNS, TARGETS)):
        precision = np.diag(precisions) + x.T @ x
        mean, precisions = np.linalg.solve(precision, precisions * mean + y @ x), np.diag(precision)
    assert_near(moments(learned(svi, stream)), (mean, precisions**-0.5), 0.1, 0.04)


def test_each_gaussian_guide_is_taken():
    shapes = {
        autoguide.AutoDiagonalNormal: (2,),
        autoguide.AutoNormal(linear): (2,),
        functools.partial(autoguide.AutoLowRankMultivariateNormal, rank=1): (2, 2),
    }
    for guide, shape in shapes.items():
        assert jn.SequentialSVI(linear, guide).init(KEY, COLUMNS, TARGETS).root.shape == shape


def test_a_guides_first_value_picks_the_mode():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("root", dist.Normal(1, 2)) ** 2), obs=y)

    start = infer.init_to_value(values={"root": -3.0})
    svi = jn.SequentialSVI(model, autoguide.AutoMultivariateNormal(model, init_loc_fn=start))
    assert learned(svi, [(np.full(20, 4.0),)]).loc[0] == pytest.approx(-2, abs=0.02)


@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.05), numpyro.optim.Adam(0.05)], ids=["optax", "own"]
)
def test_a_users_optimizer_runs_inside_numpyros_svi(optimizer, monkeypatch):
    calls, update = [], infer.SVI.update
    monkeypatch.setattr(infer.SVI, "update", lambda *args: calls.append(1) or update(*args))
    state = learned(jn.SequentialSVI(linear, optimizer=optimizer), batches(4, COLUMNS, TARGETS))
    mean, precision = conjugate(COLUMNS, TARGETS)
    assert_near(moments(state), (mean, np.sqrt(np.diag(np.linalg.inv(precision)))), 0.1, 0.04)
    assert calls


def test_an_optimizer_that_barely_moves_is_not_taken_for_converged():
    svi = jn.SequentialSVI(linear, optimizer=optax.sgd(1e-9), max_steps=55)
    with pytest.warns(jlogit.ConvergenceWarning, match="in 55 steps"):
        _, info = svi.update(svi.init(KEY, COLUMNS, TARGETS), COLUMNS, TARGETS)
    assert info.status == jlogit.Status.MAX_STEPS


def test_a_mean_that_float32_cannot_place_ends_early_and_says_so():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 1e7))), obs=y)

    svi, y = jn.SequentialSVI(model), np.float32(3e6 + NOISE[:100])
    with pytest.warns(jlogit.ConvergenceWarning, match="rounding limits"):
        state, info = svi.update(svi.init(KEY, y), y)
    assert info.status == jlogit.Status.IMPRECISE
    assert info.num_steps < 300
    assert state.loc[0] == pytest.approx(y.mean(dtype=float), abs=0.5)


def test_it_compiles_once_and_resumes_from_a_file(tmp_path, compilations):
    svi, stream = jn.SequentialSVI(linear), batches(20, COLUMNS, TARGETS)
    state = learned(svi, stream[:2], noise=2.0)
    jlogit.save(tmp_path / "state", state)
    copies = jlogit.load(tmp_path / "state"), pickle.loads(pickle.dumps(state))
    blank = svi.init(KEY, np.full((100, 2), np.nan), np.zeros(100), noise=0.5)
    with compilations() as compiled:
        after = svi.update(state, *stream[2], noise=3.0)
        for batch in stream[:2]:
            blank, _ = svi.update(blank, *batch, noise=2.0)
        for copy in (*copies, blank):
            resumed = jn.SequentialSVI(linear).update(copy, *stream[2], noise=3.0)
            chex.assert_trees_all_equal(jax.device_get(resumed), jax.device_get(after))
    assert not compiled
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == 9
    assert svi.sample(KEY, copies[0], (3, 4))["coef"].shape == (3, 4, 2)


def test_streams_under_scan_and_vmap_keep_a_bad_batch_to_itself():
    svi, x, y = (
        jn.SequentialSVI(linear),
        COLUMNS.reshape(2, 10, 100, 2),
        TARGETS.reshape(2, 10, 100),
    )
    y = np.where(y == y[1, 4, 0], np.nan, y)

    def run(x, y):
        start = svi.init(KEY, x[0], y[0], noise=1.0)
        return jax.lax.scan(lambda s, b: svi.update(s, *b, noise=1.0), start, (x, y))

    states, infos = jax.jit(jax.vmap(run))(x, y)
    is_bad = np.isnan(y).any(-1)
    assert_allclose(infos.status, is_bad * jlogit.Status.INVALID_INPUT.value)
    for i in range(2):
        alone = learned(svi, list(zip(x[i, ~is_bad[i]], y[i, ~is_bad[i]], strict=True)), noise=1.0)
        assert_allclose(states.loc[i], alone.loc, atol=1e-3)
        assert_allclose(states.root[i], alone.root, atol=1e-3)
    with pytest.raises(ValueError, match="site 'y' is not finite"):
        svi.update(alone, x[1, 4], y[1, 4], noise=1.0)


def with_site(statement):
    def model(x, y):
        statement()
        linear(x, y)

    return jn.SequentialSVI(model).init(KEY, COLUMNS, TARGETS)


def subsampled():
    with numpyro.plate("many", 10, 3):
        numpyro.sample("some", dist.Normal())


def updated(*batch):
    svi = jn.SequentialSVI(linear)
    return svi.update(svi.init(KEY, COLUMNS, TARGETS), *batch)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: with_site(lambda: numpyro.sample("coin", dist.Bernoulli(0.5))), "'coin' is discr"),
        (lambda: with_site(lambda: numpyro.param("bias", 0.0)), "'bias' is a param"),
        (lambda: with_site(subsampled), "'some' is in the subsampled plate 'many'"),
        (lambda: jn.SequentialSVI(linear, autoguide.AutoDelta), "AutoDelta"),
        (lambda: jn.SequentialSVI(linear, autoguide.AutoIAFNormal), "AutoIAFNormal"),
        (lambda: jn.SequentialSVI(linear, autoguide.AutoBNAFNormal(linear)), "AutoBNAFNormal"),
        (lambda: jn.SequentialSVI(linear, logistic), "guide logistic"),
        (lambda: jn.SequentialSVI(linear, optimizer="adam"), "optimizer is 'adam'"),
        (lambda: jn.SequentialSVI(linear, forgetting=1.5), "forgetting is 1.5"),
        (lambda: jn.SequentialSVI(linear, local="z").init(KEY, COLUMNS, TARGETS), r"\['z'\]"),
        (lambda: jn.SequentialSVI(linear, local="coef").init(KEY, X, Y), "no latent site"),
        (lambda: jn.SequentialSVI(linear).init(KEY, np.ones((1, 5000)), Y[:1]), "AutoNormal"),
        (lambda: jn.SequentialSVI(linear).update(None, X, Y), r"svi\.init"),
        (lambda: updated(X, Y), r"'coef' is of shape \(8,\) in this batch"),
        (lambda: updated(COLUMNS, None), "'y' is .* absent in the state"),
        (lambda: updated(COLUMNS, set()), r"argument \[1\] is a set"),
        (lambda: online.numpyro_svi(guide=autoguide.AutoDelta), "AutoDelta"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_learner_fits_each_batch_as_chained_svi_does():
    learner = online.numpyro_svi()
    start = learner.init(KEY, bayes.normal_prior(8))
    state, info = online.run(learner, start, X, Y, batch_size=100)
    belief = learner.posterior(state)
    found = belief.loc, np.sqrt(np.diag(belief.covariance))
    assert_near(found, chained(batches(20, X, Y)), 0.03, 0.01)
    assert state.num_fits == 20
    assert info.converged.all()


def test_the_learner_pools_short_batches_and_takes_any_likelihood():
    likelihood, y = jlogit.likelihoods.Ordinal(3), np.digitize(X[:, 0] + NOISE, [-1, 1])[:120]
    prior, x = bayes.normal_prior(2, likelihood=likelihood, covariance="diagonal"), X[:120, :2]
    options = {"sample_weight": 1.0 + Y[:120], "offset": X[:120, 3]}
    learner = online.numpyro_svi(guide=autoguide.AutoNormal, min_rows=100)
    state, _ = online.run(learner, learner.init(KEY, prior), x, y, batch_size=40, **options)
    belief, exact = learner.posterior(state), bayes.svi(KEY, prior, x, y, **options).posterior
    assert state.num_fits == 1
    assert_allclose(belief.covariance, exact.covariance, rtol=0.1)
    assert_allclose((belief.loc - exact.loc) / exact.root, 0, atol=0.15)
