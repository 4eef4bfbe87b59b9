"""What unlabelled rows add: to a generative model by EM, and to a logistic one as new priors."""

from functools import partial

import jax
import numpy as np
from scipy import special

import jlogit
from benchmarks.experiments import spam
from benchmarks.experiments.report import Panel
from evaluation import data
from jlogit import expfam

MESSAGES, PER_LETTER, SPAM_PERCENT = (
    (20, 50, 100, 200, 500, 1000),
    (1, 2, 4, 8, 16, 32),
    (2, 5, 13, 30, 50, 70, 90),
)
_SMOOTHINGS, _EM_DRAWS, _TOL = (0.01, 0.1, 0.3, 1.0), 10, 1e-4
_LETTER_POOL, _LETTER_DRAWS, _RIDGE = 4000, 5, 0.1


def _semi_supervised(
    sms: spam.Messages, labelled: np.ndarray, smoothing: float, *, unlabelled_weight: float
) -> jlogit.Logistic:
    weight = labelled.copy()
    weight[spam.POOL] = np.maximum(weight[spam.POOL], unlabelled_weight)
    result = expfam.fit_mixture(
        jax.random.key(0),
        expfam.Multinomial(),
        sms.x,
        np.where(labelled, sms.y, -1),
        num_classes=2,
        sample_weight=weight,
        smoothing=smoothing,
        tol=_TOL,
        init=expfam.fit(
            expfam.Multinomial(),
            sms.x,
            sms.y,
            num_classes=2,
            sample_weight=labelled,
            smoothing=smoothing,
        ),
    )
    model = expfam.to_logistic(result.model)
    return jlogit.Logistic(model.coef[:, 1] - model.coef[:, 0], np.diff(model.intercept)[0])


def _spam_with_em(sms: spam.Messages) -> Panel:
    methods = {
        "labelled only": spam.naive_bayes,
        "EM": partial(_semi_supervised, unlabelled_weight=1.0),
        "EM, unlabelled weight 0.1": partial(_semi_supervised, unlabelled_weight=0.1),
    }
    curves = {
        name: spam.learning_curves(sms, method, _SMOOTHINGS, MESSAGES, _EM_DRAWS)[0]
        for name, method in methods.items()
    }
    return Panel("SMS spam, naive Bayes: test error, %", "labelled messages", MESSAGES, curves)


def _letters_with_em() -> Panel:
    x, y = data.letter()
    pool, test, family = slice(_LETTER_POOL), slice(_LETTER_POOL, None), expfam.Gaussian("shared")
    errors = np.empty((2, len(PER_LETTER), _LETTER_DRAWS))
    for i, seed in np.ndindex(*errors.shape[1:]):
        rng, is_labelled = np.random.default_rng([i, seed]), np.zeros(_LETTER_POOL, bool)
        for label in range(26):
            rows = np.flatnonzero(y[pool] == label)
            is_labelled[rng.choice(rows, PER_LETTER[i], replace=False)] = True
        options = {"num_classes": 26, "ridge": _RIDGE}
        alone = expfam.fit(family, x[pool], y[pool], sample_weight=is_labelled, **options)
        labels, key = np.where(is_labelled, y[pool], -1), jax.random.key(0)
        both = expfam.fit_mixture(key, family, x[pool], labels, init=alone, tol=_TOL, **options)
        for k, joint in enumerate((alone, both.model)):
            errors[k, i, seed] = 100 * np.mean(expfam.predict(joint, x[test]) != y[test])
    curves = {"labelled only": errors[0], "EM": errors[1]}
    return Panel(
        "Letters, LDA: test error, %", "labelled images", [26 * n for n in PER_LETTER], curves
    )


def _new_priors(sms: spam.Messages) -> Panel:
    """Train on as much ham as spam, then resample the test messages to other shares of spam."""
    test = np.arange(len(sms.y))[spam.TEST]
    losses = np.empty((3, len(SPAM_PERCENT), spam.DRAWS))
    for seed in range(spam.DRAWS):
        rng, weight = np.random.default_rng(seed), np.zeros(len(sms.y))
        for label in (0, 1):
            weight[rng.choice(np.flatnonzero(sms.y[spam.POOL] == label), 200, replace=False)] = 1
        model = spam.logistic(sms, weight, 1.0)
        for i, percent in enumerate(SPAM_PERCENT):
            shares = np.array([100 - percent, percent]) / 100
            chances = (shares / np.bincount(sms.y[test]))[sms.y[test]]
            copies = np.bincount(rng.choice(test, 1000, p=chances), minlength=len(sms.y))
            estimated = expfam.fit_prior_shift(model, sms.x, [1, 1], sample_weight=copies).model
            for k, each in enumerate(
                (model, estimated, expfam.shift_priors(model, [1, 1], shares))
            ):
                margins = (2 * sms.y - 1) * np.asarray(jlogit.scores(each, sms.x))
                losses[k, i, seed] = np.average(-special.log_expit(margins), weights=copies)
    curves = dict(zip(("uncorrected", "estimated priors", "true priors"), losses, strict=True))
    title = "SMS spam, logistic: test log loss, nats"
    return Panel(title, "spam in the test set, %", SPAM_PERCENT, curves, 3, is_logarithmic=False)


def run() -> list[Panel]:
    sms = spam.messages()
    return [_spam_with_em(sms), _letters_with_em(), _new_priors(sms)]
