"""The online entries of the table of transformations."""

import jax
import numpy as np

from jlogit import bayes, online

KEY, Y = jax.random.key(0), np.arange(12) % 2


def losses(learner, x, **options):
    state = learner.init(KEY, bayes.normal_prior(2))
    return online.run(learner, state, x, Y, **options)[1].log_loss


CALLS = {
    "online.adf": lambda x: losses(online.adf(), x),
    "online.gradient_descent": lambda x: losses(online.gradient_descent(), x),
    "online.svi": lambda x: losses(online.svi(window=8, tol=1e-20), x, batch_size=4),
}
UNDIFFERENTIABLE = {"online.svi"}
