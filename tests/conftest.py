import contextlib

import jax
import pytest
from hypothesis import HealthCheck, settings

from benchmarks.data import UnavailableError

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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
