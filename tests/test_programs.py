"""Eager calls share few programs, and old ones are let go. `benchmarks.soak` is the long form."""

import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend
from scipy import sparse

from jlogit import bayes, links, online
from jlogit._core import backend, control, programs
from tests.cases import gaussian

KEY = jax.random.key(0)


@pytest.fixture
def small_budget(monkeypatch):
    """Room for at most 10 of the smallest programs."""
    monkeypatch.setattr(programs, "_entries", {})
    monkeypatch.setattr(programs, "BUDGET", 10 * programs._MAPS_PER_PROGRAM)


def num_programs():
    gc.collect()
    return len(get_backend().live_executables())


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize(
    "call",
    [
        lambda total, n: float(total(ones(n), 1)) / n,
        lambda total, n: float(total(ones(1), n)) / n,
        lambda total, n: jax.vmap(lambda x: total(x, 1))(ones(n, 1)),
    ],
    ids=["shapes", "static values", "sizes of a vmap"],
)
def test_old_programs_are_let_go(call, compilations):
    total = control.jit(lambda x, k: k * x.sum() * control.anywhere(x > 0), static_argnums=1)
    call(total, 1)
    before = num_programs()
    with compilations() as compiled:
        for n in range(2, 27):
            assert np.all(np.asarray(call(total, n)) == 1)
    assert len(compiled) >= 25
    assert num_programs() - before <= 10


@pytest.mark.usefixtures("small_budget")
def test_a_program_in_use_stays_and_so_do_the_callers_own(compilations):
    total, own = control.jit(jnp.sum), jax.jit(lambda x: x + 1)
    total(ones(1)), own(ones(1))
    with compilations() as compiled:
        for n in range(2, 22):
            total(ones(n)), total(ones(1))
        own(ones(1))
        assert len(compiled) == 20
        total(ones(2))
        assert len(compiled) == 21


@pytest.mark.usefixtures("small_budget")
def test_the_programs_of_links_that_are_made_again_and_again_are_let_go(compilations):
    before = num_programs()
    with compilations() as compiled, backend.on_host():
        kept = [links.from_log_cdf(lambda s: -jnp.exp(-s)) for _ in range(16)]
        assert all(link.log_cdf(np.zeros(1)) == -1 for link in kept)
    assert len(compiled) >= 16
    assert num_programs() - before <= 10


@pytest.mark.usefixtures("small_budget")
def test_threads_may_call_while_programs_are_let_go():
    total, sizes = control.jit(jnp.sum), list(range(15)) * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: float(total(ones(n))), sizes)) == sizes
    assert sum(entry.cost for entry in programs._entries.values()) <= programs.BUDGET


def test_some_dozens_of_filters_fit_the_budget(monkeypatch):
    monkeypatch.setattr(programs, "_entries", {})
    learner = online.adf()
    learner.update(learner.init(KEY, bayes.normal_prior(3)), *gaussian(40))
    assert 0 < 48 * sum(entry.cost for entry in programs._entries.values()) < programs.BUDGET


@pytest.mark.parametrize("convert", [np.asarray, jax.device_put, sparse.csr_array])
def test_updates_and_runs_of_many_lengths_share_a_program(convert, compilations):
    (x, y), learner = gaussian(64), online.adf()
    state = learner.init(KEY, bayes.normal_prior(3))
    x[:, 1:] = 0

    def calls(count):
        rows = convert(x[:count])
        _, info = learner.update(state, rows, y[:count])
        assert info.log_loss.shape == info.skipped.shape == info.converged.shape == (count,)
        online.run(learner, state, rows, y[:count], batch_size=count)
        assert learner.predict_proba(state, rows).shape == (count,)

    calls(33)
    with compilations() as compiled:
        for count in range(34, 65):
            calls(count)
    assert not compiled
