"""The exponential-family rows of the table of transformations."""

import jax
import numpy as np

from jlogit import Logistic, crf, expfam

Y = np.arange(12) % 2
QDA = expfam.Gaussian("per_class")
INITIAL, TRANSITIONS = np.array([0.4, 0.6]), np.array([[0.7, 0.3], [0.0, 1.0]])
MODEL = Logistic(np.array([0.5, -1.0]), 0.2)


def _mixture(x):
    labels, key = np.where(np.arange(12) < 8, Y, -1), jax.random.key(0)
    fit = expfam.fit_mixture(key, expfam.Gaussian("diagonal"), x, labels, num_classes=2, tol=1e-14)
    return fit.model.means


CALLS = {
    "expfam.fit": lambda x: expfam.fit(QDA, x, Y).natural,
    "expfam.predict_proba": lambda x: expfam.predict_proba(expfam.fit(expfam.Gaussian(), x, Y), x),
    "expfam.to_logistic": lambda x: expfam.to_logistic(expfam.fit(expfam.Gaussian(), x, Y)).coef,
    "expfam.from_logistic": lambda x: expfam.from_logistic(MODEL, x).priors,
    "expfam.hmm_to_chain": lambda x: crf.log_partition(
        expfam.hmm_to_chain(INITIAL, TRANSITIONS, x)
    ),
    "expfam.fit_hmm": lambda x: expfam.fit_hmm(QDA, x, Y, num_states=2).emissions.means,
    "expfam.fit_mixture": _mixture,
}
