"""Dense fits against scikit-learn, and the likelihood against the time to read the data."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jlogit
from benchmarks import harness, tuning
from benchmarks.harness import Peer, Row
from evaluation import data

_SOLVERS = ("newton-cholesky", "lbfgs", "newton-cg", "sag", "saga")


def tall(correlation: float) -> tuple[np.ndarray, np.ndarray]:
    """500,000 x 100 with neighbouring columns correlated, sorted by label."""
    rng = np.random.default_rng(0)
    columns = rng.standard_normal((100, 500_000), np.float32)
    for j in range(1, len(columns)):
        columns[j] = correlation * columns[j - 1] + (1 - correlation**2) ** 0.5 * columns[j]
    coef = rng.normal(0, 0.2, len(columns)).astype(np.float32)
    y = rng.random(columns.shape[1]) < special.expit(coef @ columns)
    order = np.argsort(y, kind="stable")
    return np.ascontiguousarray(columns.T[order]), y[order].astype(np.int32)


def _fit(
    work: str, x: np.ndarray, y: np.ndarray, num_classes: int | None, target: float
) -> list[Row]:
    """Both sides start from the same NumPy arrays, so jlogit's time includes the transfer."""

    def fit(x: Any = x, y: Any = y) -> jlogit.Fit:
        return jlogit.fit(x, y, num_classes=num_classes, l2=1.0)

    cold, result = harness.first_call(fit)
    ours = np.asarray(result.model.coef), np.asarray(result.model.intercept)
    solvers = _SOLVERS if num_classes else (*_SOLVERS, "liblinear")
    settings = tuning.scikit_learn(x, y, 1.0, solvers=solvers)
    tight = [tuning.quietly(partial(solve, 1e-10)) for _, solve in settings[:1]]
    gap = tuning.gap_to_best(x, y, 1.0, 0.0, [ours, *tight])
    harness.require(result.converged and gap(ours) <= tuning.GAP, f"{work} missed the optimum")
    return harness.compare(
        work,
        fit,
        tuning.fastest(settings, gap, target),
        cold_seconds=cold,
        memory=harness.temporary_bytes(fit, x, y),
        accuracy=f"objective {gap(ours):.0e} above the best" if tight else "converged",
    )


def binary(correlation: float, target: float) -> list[Row]:
    return _fit(
        f"binary fit, 500,000 x 100, correlation {correlation}", *tall(correlation), None, target
    )


def softmax() -> list[Row]:
    return _fit("softmax fit, letter, 16,000 x 16 x 26", *data.letter(), 26, 3)


def likelihood() -> list[Row]:
    host_x, host_y = tall(0.0)
    model = jlogit.Logistic(jnp.full(100, 0.1), jnp.zeros(()))
    x, y = jax.device_put((host_x, host_y))
    both = jax.jit(jax.value_and_grad(lambda *args: jlogit.log_likelihood(*args).sum()))
    cold, (_, gradient) = harness.first_call(lambda: both(model, x, y))
    right = (host_y - special.expit(host_x @ np.asarray(model.coef, np.float64))) @ host_x
    error = np.abs(np.asarray(gradient.coef) - right).max() / np.abs(right).max()
    harness.require(error < 1e-4, "wrong gradient of the likelihood")
    read = jax.jit(jnp.sum)
    return harness.compare(
        "likelihood and gradient, 500,000 x 100",
        lambda: both(model, x, y),
        [Peer("reading x once", lambda: read(x))],
        cold_seconds=cold,
        memory=harness.temporary_bytes(both, model, x, y),
        accuracy=f"gradient {error:.0e} from float64",
    )


CASES = [partial(binary, 0.0, 2.5), partial(binary, 0.9, 3), softmax, likelihood]
