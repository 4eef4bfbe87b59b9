"""A caller's `jax.default_matmul_precision` reaches scores and likelihoods, and no solver."""

import re

import jax
import numpy as np
import pytest

import jlogit
from tests.cases import gaussian

X, Y = (values.astype(np.float32) for values in gaussian(40))
MODEL = jlogit.Logistic(np.ones(3, np.float32), np.float32(0))


def precisions(function, *args, on="40x3x"):
    """Those of the products with an operand of that shape, in the program for a GPU."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line and on in line]
    return {found for line in products for found in re.findall(r"precision = \[(\w+)", line)}


@pytest.mark.parametrize(
    "call",
    [jlogit.scores, jax.grad(lambda *args: jlogit.log_likelihood(*args, Y).sum(), (0, 1))],
    ids=["scores", "gradient of the likelihood"],
)
def test_products_are_in_full_precision_unless_the_caller_chooses(call):
    assert precisions(call, MODEL, X) == {"HIGHEST"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(call, MODEL, X) == {"HIGH"}
    assert precisions(call, MODEL, X) == {"HIGHEST"}


def test_a_gradient_keeps_the_choice_that_its_function_made():
    def loss(model):
        with jax.default_matmul_precision("tensorfloat32"):
            return jlogit.objective(model, X, Y)

    assert precisions(jax.grad(loss), MODEL) == {"HIGH"}


def test_an_eager_call_has_a_program_for_each_choice(compilations):
    jlogit.scores(MODEL, X, backend="jax")
    with compilations() as compiled, jax.default_matmul_precision("tensorfloat32"):
        jlogit.scores(MODEL, X, backend="jax")
    assert len(compiled) == 1


def test_fits_and_float64_ignore_the_choice():
    with jax.default_matmul_precision("bfloat16"):
        slope = jax.grad(lambda x: jlogit.fit(x, Y).model.coef[0])
        assert precisions(slope, X, on="") == {"HIGHEST"}
        with jax.enable_x64():
            assert precisions(jlogit.scores, MODEL, X.astype(np.float64)) == {"HIGHEST"}
