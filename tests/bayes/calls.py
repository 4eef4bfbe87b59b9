"""The Bayesian rows of the table of transformations."""

import jax
import jax.numpy as jnp
import numpy as np

from jlogit import bayes

Y = np.array([0, 1, 1, 0, 1, 0, 0, 1, 1, 1, 0, 1])


def belief():
    return bayes.Belief(jnp.ones(3), jnp.eye(3))


def svi(x):
    # Newton's steps carry no derivatives, and with more steps they too would be compiled.
    return bayes.svi(jax.random.key(0), bayes.normal_prior(2), x, Y, tol=1e-20, max_steps=150)


CALLS = {
    "bayes.svi": lambda x: svi(x).posterior.loc,
    "bayes.laplace": lambda x: (
        bayes.laplace(bayes.normal_prior(2), x, Y, tol=1e-20).posterior.covariance
    ),
    "bayes.predict_proba": lambda x: bayes.predict_proba(belief(), x),
    "bayes.predict_log_proba": lambda x: bayes.predict_log_proba(belief(), x),
    "bayes.log_likelihood": lambda x: bayes.log_likelihood(belief(), x, Y),
    "bayes.credible_interval": lambda x: bayes.credible_interval(belief(), x)[0],
    "bayes.uncertainty": lambda x: bayes.uncertainty(belief(), x).ignorance,
}
UNDIFFERENTIABLE: set[str] = set()
