"""What has changed since each earlier format, for files and pickles alike.

A field that is merely new needs no entry: it takes its default, which must give the old behaviour.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jlogit import likelihoods, links
from jlogit._core.status import Status
from jlogit._gaussian import belief

FORMAT_VERSION = 2

Fields = dict[str, Any]


def migrated(name: str, version: int, fields: Fields) -> Fields:
    """The fields that the type `name` had in the format `version`, as it has them now."""
    for older in range(version, FORMAT_VERSION):
        if step := _MIGRATIONS.get(older, {}).get(name):
            fields = step(**fields)
    if version == 1 and name.startswith("online."):
        # A learner's beliefs replace each other in its loops, so all need the same structure.
        fields = {key: _unflagged(value) for key, value in fields.items()}
    return fields


def _with_likelihood(
    link: links.Link = links.logit, num_classes: int | None = None, **rest: Any
) -> Fields:
    if num_classes is None:
        return rest | {"likelihood": likelihoods.Bernoulli(link)}
    return rest | {"likelihood": likelihoods.Categorical(int(num_classes))}


def _logistic(**fields: Any) -> Fields:
    return _with_likelihood(thresholds=None, **fields)


def _belief(**fields: Any) -> Fields:
    fields = _with_likelihood(**fields)
    if not isinstance(fields["loc"], np.ndarray):
        return fields
    return fields | {"needs_float64": belief.flagged(belief.Belief(**fields)).needs_float64}


def _unflagged(value: Any) -> Any:
    is_belief = isinstance(value, belief.Belief)
    return dataclasses.replace(value, needs_float64=False) if is_belief else value


def _approximation(converged: Any, **rest: Any) -> Fields:
    return rest | _status(converged, np.isnan(rest["log_evidence"]))


def _em_fit(converged: Any, **rest: Any) -> Fields:
    history = np.asarray(rest["history"])
    ran_out = np.asarray(rest["num_steps"]) == history.shape[-1] - 1
    return rest | _status(converged, np.isnan(history[..., -1]), ran_out)


def _prior_shift(converged: Any, **rest: Any) -> Fields:
    return rest | _status(converged, np.isnan(rest["class_priors"]).any(-1))


def _with_compensation(excess: Any, **rest: Any) -> Fields:
    return rest | {"compensation": excess}


def _status(converged: Any, is_bad: Any, ran_out: Any = True) -> Fields:
    """The field that replaces `converged`, in the same kind of array."""
    causes = [np.asarray(flag) for flag in (is_bad, converged, ran_out)]
    codes = [Status.INVALID_INPUT, Status.CONVERGED, Status.MAX_STEPS]
    status = np.select(causes, codes, Status.STALLED).astype(np.int32)
    return {"status": jnp.asarray(status) if isinstance(converged, jax.Array) else status}


# For each format, how a type's fields become those of the next one.
_MIGRATIONS: dict[int, dict[str, Callable[..., Fields]]] = {
    1: {
        "Logistic": _logistic,
        "bayes.Belief": _belief,
        "bayes.Approximation": _approximation,
        "online.ADFState": _with_compensation,
        "online.DescentState": _with_compensation,
        "online.ReplayState": _with_compensation,
        "expfam.EMFit": _em_fit,
        "expfam.PriorShift": _prior_shift,
    },
}

# A pickle of format 1 names a class by its module. For those that have moved, their names now.
MOVED: dict[str, dict[str, str]] = {
    "jlogit._matrix.sparse": {"Entries": "Sparse.Triplets"},
    "jlogit._solvers.status": {"Status": "Status", "ConvergenceWarning": "ConvergenceWarning"},
    "jlogit.bayes._belief": {"Belief": "bayes.Belief"},
    "jlogit.online._rows": {"Rows": "online.Rows"},
}

# The attributes that an estimator's older pickles lack, with values that give the old behaviour.
NEW_ATTRIBUTES: dict[str, Fields] = {
    "BayesianLogisticRegression": {"_origin": None, "_stream_origin": None, "_centred": None},
    "LogisticRegression": {"backend": "auto"},
    "LogisticRegressionCV": {"backend": "auto"},
    "GenerativeClassifier": {"fallback_variance": None, "binarize": 0.0},
}
