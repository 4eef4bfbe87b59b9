"""Shapes that fill a GPU, and the share of its memory bandwidth that the likelihood reaches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jlogit
from benchmarks import chains, harness
from benchmarks.harness import Peer, Row
from evaluation import data


def on_gpu(case: Callable[..., list[Row]], *args: Any, **options: Any) -> list[Row]:
    if not harness.is_gpu():
        raise data.UnavailableError("the large shapes need a GPU")
    return case(*args, **options)


def _rows(rows: int, features: int) -> tuple[jlogit.Logistic, Any, Any]:
    x_key, y_key = jax.random.split(jax.random.key(0))
    model = jlogit.Logistic(jnp.cos(jnp.arange(features)) / features**0.5, jnp.zeros(()))
    x = jax.random.normal(x_key, (rows, features))
    return model, x, jax.random.logistic(y_key, (rows,)) < jlogit.scores(model, x)


def _slopes(model: jlogit.Logistic, x: Any, y: Any) -> Any:
    """The log-likelihood's gradient in the coefficients, in float64."""

    @jax.jit
    def formula(coef: Any, intercept: Any, x: Any, y: Any) -> Any:
        errors = y - jax.nn.sigmoid((x * coef.astype(float)).sum(1) + intercept)
        return (errors[:, None] * x).sum(0)

    with jax.enable_x64():
        return jax.device_get(formula(model.coef, model.intercept, x, y))


def likelihood(rows: int, features: int) -> list[Row]:
    """The value reads x and so does the gradient. A copy moves as many bytes."""
    model, x, y = _rows(rows, features)
    both = jax.jit(jax.value_and_grad(lambda *args: jlogit.log_likelihood(*args).sum()))
    cold, (_, gradient) = harness.first_call(lambda: both(model, x, y))
    error = abs(jax.device_get(gradient.coef) - _slopes(model, x, y)).max() / rows**0.5
    harness.require(error < 1e-3, "wrong gradient of the likelihood")
    copy = jax.jit(jnp.negative)
    (row,) = harness.compare(
        f"likelihood and gradient, {rows:,} x {features}",
        lambda: both(model, x, y),
        [Peer("copying x", lambda: copy(x), 0.6)],
        cold_seconds=cold,
        memory=harness.temporary_bytes(both, model, x, y),
        accuracy=f"gradient {error:.0e} of its noise from float64",
    )
    row.work += f": {2 * x.nbytes / row.seconds / 1e12:.2f} TB/s"
    return [row]


def fit(rows: int, features: int) -> list[Row]:
    _, x, y = _rows(rows, features)
    cold, result = harness.first_call(lambda: jlogit.fit(x, y))
    error = abs(_slopes(result.model, x, y)).max() / rows**0.5
    harness.require(result.converged and error < 0.01, "the large fit missed the optimum")
    read = jax.jit(jnp.sum)
    return harness.compare(
        f"binary fit on the card, {rows:,} x {features}",
        lambda: jlogit.fit(x, y),
        [Peer("reading x once", lambda: read(x), 1 / 25)],
        cold_seconds=cold,
        memory=harness.temporary_bytes(jlogit.fit, x, y),
        accuracy=f"gradient {error:.0e} of its noise",
    )


CASES = [
    partial(on_gpu, likelihood, 16_000_000, 100),
    partial(on_gpu, likelihood, 4_000_000, 512),
    partial(on_gpu, fit, 5_000_000, 200),
    partial(on_gpu, chains.loss_and_gradient, (512, 512, 32)),
    partial(on_gpu, chains.parallel, (1, 100_000, 5)),
]
