"""The manual's examples run, and its table of transformations is true."""

import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jlogit
from jlogit import bayes, crf, likelihoods, online

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_examples_run(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\(([^)#:]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / target).exists()


RNG = np.random.default_rng(0)
X, DIRECTION, PAIRS = RNG.normal(size=(12, 2)), RNG.normal(size=(12, 2)), RNG.normal(size=(2, 2))
Y, MODEL = np.arange(12) % 2, jlogit.Logistic(np.array([0.5, -1.0]), 0.2)


def stream(x):
    learner = online.svi(window=8, tol=1e-20)
    state = learner.init(jax.random.key(0), bayes.normal_prior(2))
    return online.run(learner, state, x, Y, batch_size=4)[1].log_loss


CALLS = {
    "likelihoods.bernoulli_log_prob": lambda x: likelihoods.bernoulli_log_prob(x[:, 0], Y),
    "likelihoods.categorical_log_prob": lambda x: likelihoods.categorical_log_prob(x, Y),
    "fit": lambda x: jlogit.fit(x, Y, l2=1).model.coef,
    "fit_path": lambda x: jlogit.fit_path(x, Y, l2=[2, 1]).model.coef,
    "cross_validate": lambda x: jlogit.cross_validate(x, Y, 2, l2=[2, 1]).log_loss,
    "scores": lambda x: jlogit.scores(MODEL, x),
    "predict": lambda x: jlogit.predict(MODEL, x),
    "predict_proba": lambda x: jlogit.predict_proba(MODEL, x),
    "predict_log_proba": lambda x: jlogit.predict_log_proba(MODEL, x),
    "log_likelihood": lambda x: jlogit.log_likelihood(MODEL, x, Y),
    "objective": lambda x: jlogit.objective(MODEL, x, Y, l2=1),
    "with_reference_class": lambda x: jlogit.with_reference_class(jlogit.Logistic(x, x[0]), 0).coef,
    "metrics.logistic_loss": jlogit.metrics.logistic_loss,
    "crf.log_partition": lambda x: crf.log_partition(crf.Chain(x, PAIRS)),
    "crf.score": lambda x: crf.score(crf.Chain(x, PAIRS), Y),
    "crf.log_prob": lambda x: crf.log_prob(crf.Chain(x, PAIRS), Y),
    "crf.marginals": lambda x: crf.marginals(crf.Chain(x, PAIRS)),
    "crf.viterbi": lambda x: crf.viterbi(crf.Chain(x, PAIRS))[1],
    "bayes.svi": lambda x: (
        bayes.svi(jax.random.key(0), bayes.normal_prior(2), x, Y, tol=1e-20).posterior.loc
    ),
    "bayes.predict_proba": lambda x: bayes.predict_proba(bayes.Belief(jnp.ones(3), jnp.eye(3)), x),
    "online.run": stream,
}
ROWS = re.findall(
    r"^\| `([\w.]+)` ((?:\| (?:yes|no) )+)\|$", (ROOT / "docs/numerics.md").read_text(), re.M
)
CELLS = [
    (name, column)
    for name, cells in ROWS
    for column, cell in zip(
        ["jit", "vmap", "grad", "jvp", "second"], re.findall(r"\w+", cells), strict=True
    )
    if cell == "yes"
]


def test_the_table_lists_these_calls():
    assert [name for name, _ in ROWS] == list(CALLS)


@pytest.mark.parametrize(("name", "column"), CELLS)
def test_table_of_transformations(name, column):
    call, step = CALLS[name], 1e-3

    def along(t):
        return (call(X + t * jnp.asarray(DIRECTION)) ** 2).sum()

    with jax.enable_x64():
        below, here, above = (along(t) for t in (-step, 0.0, step))
        slope, bend = (above - below) / (2 * step), (above - 2 * here + below) / step**2
        got, right = {
            "jit": lambda: (jax.jit(along)(0.0), here),
            "vmap": lambda: (jax.vmap(along)(jnp.array([-step, step])), jnp.array([below, above])),
            "grad": lambda: (jax.grad(along)(0.0), slope),
            "jvp": lambda: (jax.jvp(along, (0.0,), (1.0,))[1], slope),
            "second": lambda: (jax.hessian(along)(0.0), bend),
        }[column]()
        chex.assert_trees_all_close(got, right, rtol=1e-8 if column in ("jit", "vmap") else 1e-3)
