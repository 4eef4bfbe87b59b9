"""scikit-learn's checks of its estimator contract, and the import."""

import importlib
import sys

import pytest
from sklearn.utils.estimator_checks import check_estimator

from jlogit import sklearn as estimators


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("estimator", "expected_failures"),
    [
        (estimators.LogisticRegression(), set()),
        # Two values of C take every path that ten do.
        (estimators.LogisticRegressionCV(Cs=2), set()),
        (estimators.BayesianLogisticRegression(), set()),
        (estimators.KernelLogisticRegression(), set()),
        (estimators.GenerativeClassifier(), set()),
        slow(estimators.LogisticRegressionCV(), set()),
        slow(estimators.GenerativeClassifier("gaussian"), set()),
        # The check wants a log-probability of -inf wherever the probability underflows.
        slow(estimators.LogisticRegression(link="cloglog"), {"check_classifiers_train"}),
    ],
    ids=repr,
)
def test_check_estimator(estimator, expected_failures):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 50
    assert failed.keys() == expected_failures, failed


@pytest.mark.parametrize("package", ["sklearn", "narwhals"])
def test_a_missing_package_gives_the_install_command(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "jlogit.sklearn")
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[sklearn\]"'):
        importlib.import_module("jlogit.sklearn")
