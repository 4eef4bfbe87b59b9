"""Regression's rows in the table of transformations."""

import numpy as np

import jlogit
from jlogit import likelihoods

Y, MODEL = np.arange(12) % 2, jlogit.Logistic(np.array([0.5, -1.0]), 0.2)

CALLS = {
    "likelihoods.bernoulli_log_prob": lambda x: likelihoods.bernoulli_log_prob(x[:, 0], Y),
    "likelihoods.categorical_log_prob": lambda x: likelihoods.categorical_log_prob(x, Y),
    "fit": lambda x: jlogit.fit(x, Y, l2=1).model.coef,
    "fit_path": lambda x: jlogit.fit_path(x, Y, l2=[2, 1]).model.coef,
    "cross_validate": lambda x: jlogit.cross_validate(x, Y, 2, l2=[2, 1]).log_loss,
    "scores": lambda x: jlogit.scores(MODEL, x),
    "predict": lambda x: jlogit.predict(MODEL, x),
    "predict_proba": lambda x: jlogit.predict_proba(MODEL, x),
    "predict_log_proba": lambda x: jlogit.predict_log_proba(MODEL, x),
    "log_likelihood": lambda x: jlogit.log_likelihood(MODEL, x, Y),
    "objective": lambda x: jlogit.objective(MODEL, x, Y, l2=1),
    "with_reference_class": lambda x: jlogit.with_reference_class(jlogit.Logistic(x, x[0]), 0).coef,
    "metrics.logistic_loss": jlogit.metrics.logistic_loss,
}
UNDIFFERENTIABLE = {"predict"}
