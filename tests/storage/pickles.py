"""Pickles of every stored record and of every estimator, and numbers computed from them.

``python -m tests.storage.pickles`` writes the folder of the current format version if it is
missing, after `tests.storage.samples` has run. Never write a released one again.
"""

import json
import pickle

import numpy as np
import pandas as pd
from scipy import sparse

import jlogit
from jlogit import online, sklearn
from jlogit.storage import _file
from tests.storage.samples import CLASSES, COUNTS, FOLDER, SENTENCES, TAGS, X, Y

FRAME, WORDS = pd.DataFrame(X, columns=["age", "dose"]), np.where(Y, "yes", "no")


def streaming(**options):
    return sklearn.BayesianLogisticRegression(**options).partial_fit(X[:8], Y[:8])


def predicted(model):
    return model.predict_proba(X)


def summarised(model, x, y):
    return [model.predict_proba(x), model.summary(x, y).std_err.coef]


def resumed(model):
    return [predicted(model), predicted(model.partial_fit(X[8:], Y[8:])), model.log_evidence_]


# How to make each object, and how to use it.
OTHERS = {
    "status": (lambda: jlogit.Status.SEPARATED, lambda status: [status is jlogit.Status(3)]),
    "sparse": (
        lambda: jlogit.as_sparse(sparse.csr_array(COUNTS * X)),
        lambda x: [jlogit.fit(x, Y, l2=0.1, solver="newton").model.coef],
    ),
    "logistic": (
        lambda: sklearn.LogisticRegression(C=np.inf, link="probit").fit(FRAME, WORDS),
        lambda model: summarised(model, FRAME, WORDS),
    ),
    "softmax": (
        lambda: sklearn.LogisticRegression(C=10).fit(X, CLASSES),
        lambda model: summarised(model, X, CLASSES),
    ),
    "logistic_cv": (
        lambda: sklearn.LogisticRegressionCV(Cs=[1, 10], cv=2, scoring="neg_log_loss").fit(X, Y),
        lambda model: [*summarised(model, X, Y), model.C_],
    ),
    "bayesian": (
        lambda: sklearn.BayesianLogisticRegression(learner=online.adf()).fit(X[:8], Y[:8]),
        lambda model: [*model.coef_interval(), *model.predict_interval(X), *resumed(model)],
    ),
    "bayesian_stream": (streaming, resumed),
    "diagonal_stream": (lambda: streaming(covariance="diagonal"), resumed),
    "lda": (lambda: sklearn.GenerativeClassifier().fit(X, CLASSES), predicted),
    "naive_bayes": (
        lambda: sklearn.GenerativeClassifier("bernoulli").fit(COUNTS > 0, Y),
        lambda model: model.predict_proba(COUNTS > 0),
    ),
    "kernel": (lambda: sklearn.KernelLogisticRegression().fit(X, Y), predicted),
    "crf": (
        lambda: sklearn.CRF().fit(SENTENCES, TAGS),
        lambda model: [token["B-X"] for row in model.predict_marginals(SENTENCES) for token in row],
    ),
}


def answer(name, value):
    return np.concatenate([np.ravel(part) for part in OTHERS[name][1](value)], dtype=float)


def main():
    folder = FOLDER / f"pickles_{_file.FORMAT_VERSION}"
    folder.mkdir()
    files = sorted(FOLDER.glob(f"version_{_file.FORMAT_VERSION}/*.safetensors"))
    records = {path.stem: jlogit.load(path) for path in files}
    (folder / "records.pickle").write_bytes(pickle.dumps(records))
    for name, (make, _) in OTHERS.items():
        value = make()
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
        numbers = [float(f"{number:.7g}") for number in answer(name, value).tolist()]
        (folder / f"{name}.json").write_text(f"{json.dumps(numbers)}\n")


if __name__ == "__main__":
    main()
