"""Laplace and Fourier kernels of each family, against SciPy's distributions by summation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics.pairwise import rbf_kernel

from jlogit import Logistic, expfam
from jlogit.expfam import kernels, member

RNG = np.random.default_rng(0)
DATA, STEPS = RNG.normal(size=(20, 3)), RNG.uniform(-0.1, 0.1, (20, 5))


class Rayleigh(expfam.Family):
    def statistic(self, x):
        return x**2

    def log_partition(self, natural):
        return -jnp.log(-2 * natural).sum()

    def sample(self, key, natural):
        return jnp.sqrt(jax.random.exponential(key, natural.shape) / -natural)


def grid(distribution, *axes):
    """Points, and their share of the mass."""
    points = np.array(list(itertools.product(*axes)), float)
    mass = (getattr(distribution, "pmf", None) or distribution.pdf)(points)
    mass = mass.reshape(len(points), -1).prod(1)
    return points, mass / mass.sum()


LINE, HALF_LINE = np.linspace(-9, 9, 61), np.arange(0.002, 30, 0.004)
COUNTS, PRECISION = range(25), np.array([[2, 0.5], [0.5, 1]])
# A family, natural parameters, and the same distribution on a grid.
CASES = {
    "shared": (expfam.Gaussian(), [0.5, -1], grid(stats.norm([0.5, -1]), LINE, LINE)),
    "diagonal": (expfam.Gaussian("diagonal"), [2, -2], grid(stats.norm(0.5, 0.5), LINE)),
    "per_class": (
        expfam.Gaussian("per_class"),
        [2, 0.5, -1, -0.5, -0.5],
        grid(stats.multivariate_normal([1, 0], np.linalg.inv(PRECISION)), LINE, LINE),
    ),
    "bernoulli": (
        expfam.Bernoulli(),
        [0, 2],
        grid(stats.bernoulli(special.expit([0, 2])), [0, 1], [0, 1]),
    ),
    "poisson": (expfam.Poisson(), np.log([0.5, 3]), grid(stats.poisson([0.5, 3]), COUNTS, COUNTS)),
    "multinomial": (
        expfam.Multinomial(3),
        np.log([0.2, 0.8]),
        grid(stats.multinomial(3, [0.2, 0.8]), range(4), range(4)),
    ),
    "categorical": (
        expfam.Categorical(3),
        np.log([0.2, 0.5, 0.3]),
        (np.arange(3.0)[:, None], np.array([0.2, 0.5, 0.3])),
    ),
    "exponential": (expfam.Exponential(), [-2], grid(stats.expon(scale=0.5), HALF_LINE)),
    "gamma": (expfam.Gamma(), [-2, 2], grid(stats.gamma(3, scale=0.5), HALF_LINE)),
    "product": (
        expfam.Product([expfam.Poisson(), expfam.Bernoulli()], [1, 0]),
        [0, 0],
        (
            np.array(list(itertools.product([0.0, 1.0], COUNTS))),
            np.tile(stats.poisson.pmf(COUNTS, 1) / 2, 2),
        ),
    ),
    "own": (Rayleigh(), [-2], grid(stats.rayleigh(scale=0.5), HALF_LINE)),
}


def assert_is_gram_of(got, features, mass):
    right = ((features * mass) @ features.conj().T).real
    np.testing.assert_allclose(got, right, atol=5e-5)
    assert np.linalg.eigvalsh(np.asarray(got, float)).min() > -5e-7 * np.trace(got)


@pytest.mark.parametrize("name", CASES)
def test_the_laplace_kernel_is_a_positive_definite_expectation(name):
    family, natural, (points, mass) = CASES[name]
    steps = STEPS[:, : len(natural)]
    got = kernels.gram(kernels.LaplaceTransform(member(family, natural)), steps)
    assert_is_gram_of(got, np.exp(steps @ np.asarray(family.statistic(points)).T), mass)


@pytest.mark.parametrize("name", CASES)
def test_the_fourier_kernel_is_a_positive_definite_expectation(name):
    family, natural, (points, mass) = CASES[name]
    x, frequencies = DATA[:, : points.shape[1]], points**2 if name == "own" else points
    got = kernels.gram(kernels.FourierTransform(member(family, natural)), x)
    assert_is_gram_of(got, np.exp(1j * x @ frequencies.T), mass)


def test_a_gaussian_gives_the_rbf_kernel_by_either_transform():
    right = rbf_kernel(DATA, gamma=0.5)
    for kernel in (
        kernels.FourierTransform(member(expfam.Gaussian(), np.zeros(3))),
        kernels.LaplaceTransform(expfam.Gaussian(), normalised=True),
        kernels.RBF(),
    ):
        np.testing.assert_allclose(kernels.gram(kernel, DATA), right, atol=5e-6)


def tilted_sample():
    joint = expfam.from_logistic(Logistic(np.ones(3), 0.0), DATA[:4])
    mass = 1 + np.exp(DATA[:4].sum(1))
    return joint, mass / mass.sum()


def test_a_joint_counts_as_the_mixture_of_its_classes():
    joint, mass = tilted_sample()
    got = kernels.gram(kernels.FourierTransform(joint), DATA)
    assert_is_gram_of(got, np.exp(1j * DATA @ DATA[:4].T), mass)
    got = kernels.gram(kernels.LaplaceTransform(joint), STEPS[:, :3])
    assert_is_gram_of(got, np.exp(STEPS[:, :3] @ DATA[:4].T), mass)


@pytest.mark.parametrize("name", ["shared", "own"])
def test_draws_from_the_base_are_random_fourier_features(name):
    family, natural, (points, _) = CASES[name]
    kernel, x = kernels.FourierTransform(member(family, natural)), DATA[:, : points.shape[1]]
    features = kernels.random_fourier(jax.random.key(0), kernel, x, 20_000)(x)
    np.testing.assert_allclose(np.inner(features, features), kernels.gram(kernel, x), atol=0.03)


def test_a_large_rate_keeps_its_digits():
    x = DATA[:, :2] / 100
    gaps = x[:, None] - x
    right = np.exp(1e4 * np.expm1(1j * gaps).sum(-1)).real
    kernel = kernels.FourierTransform(member(expfam.Poisson(), np.log([1e4, 1e4])))
    np.testing.assert_allclose(kernels.gram(kernel, x), right, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "x", "message"),
    [
        (kernels.LaplaceTransform(expfam.Exponential()), [[-3], [1]], r"undefined .* x\[1\]"),
        (kernels.LaplaceTransform(expfam.Gaussian()), [[1], [30]], r"overflows float32 at x\[1\]"),
        (kernels.LaplaceTransform(expfam.Gamma()), [[1, 1, 1]], "natural parameter"),
        (kernels.FourierTransform(expfam.Poisson()), [[1]], "expfam.member"),
        (kernels.FourierTransform("gaussian"), [[1]], "a Joint or a Member"),
    ],
)
def test_bad_input_names_its_cause(kernel, x, message):
    with pytest.raises(ValueError, match=message):
        kernels.gram(kernel, x)
