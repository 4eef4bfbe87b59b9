import contextlib
import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from evaluation.data import UnavailableError
from jlogit._core import devices, dispatch

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Compiling is most of a test's time. These settings make it four times as fast, at the price of
# slower programs. They hold for a whole process, so `make test` starts a second one with
# `--optimise` for the tests marked `optimised`.
_QUICK_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="compile as JAX does by default")


def pytest_configure(config):
    # Tracing makes many small objects and records a traceback for each operation.
    gc.set_threshold(100_000, 50, 100)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    is_quick = not config.getoption("--optimise")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    # JAX 0.11 dropped the first flag, and XLA aborts on one that it does not know.
    if is_quick and jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_QUICK_FLAGS}".strip()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def accelerator_forms():
    """Makes a module's calls take the forms that a GPU would."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "is_cpu", lambda: False)
        yield


@pytest.fixture(params=["numpy", "jax"])
def either_backend(request, monkeypatch):
    """Runs a test twice: with small host tables in NumPy, as by default, and with them compiled."""
    if request.param == "jax":
        monkeypatch.setattr(dispatch, "HOST_SECONDS", 0)
    return request.param


@pytest.fixture
def compiled(monkeypatch):
    """For tests of what only a compiled call does."""
    monkeypatch.setattr(dispatch, "HOST_SECONDS", 0)


@pytest.fixture
def compilations():
    """A context manager that yields a list with one entry per compilation inside it."""

    @contextlib.contextmanager
    def count():
        events = []

        def listen(event, duration, **_):
            if event.endswith("backend_compile_duration"):
                events.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield events
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return count


@pytest.fixture(autouse=True)
def _docstring_examples(request, doctest_namespace):
    """They may use `jax`, and must work for those who forbid implicit promotion."""
    with contextlib.ExitStack() as stack:
        if isinstance(request.node, pytest.DoctestItem):
            doctest_namespace["jax"] = jax
            stack.enter_context(jax.numpy_rank_promotion("raise"))
            stack.enter_context(jax.numpy_dtype_promotion("strict"))
        yield
