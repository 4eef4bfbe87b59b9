"""What `LogisticRegression` and `LogisticRegressionCV` share: options, prediction, the summary."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.utils import Tags
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.validation import check_is_fitted

from jlogit import links, regression
from jlogit._core import checks, status
from jlogit.regression import Fit, Logistic, Status, Summary
from jlogit.sklearn import _base, _reading
from jlogit.sklearn._discriminative import Discriminative
from jlogit.sklearn._problem import Options

_OWN_SOLVERS = ("auto", "newton", "cg")
_PEER_SOLVERS = ("lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga")
# "deprecated" is scikit-learn's own default, so that its get_params() can be passed on.
_PENALTIES = ("auto", "l1", "l2", "elasticnet", None, "none", "deprecated")


class _Training(NamedTuple):
    """The rows of a fit. `x` may be the caller's own array, which is too large to copy."""

    x: Any
    indices: np.ndarray
    weight: np.ndarray
    fingerprint: bytes


class LinearClassifier(Discriminative):
    """Predicts from `coef_` and `intercept_` in NumPy, so that no batch size compiles."""

    penalty: str | None
    dual: bool
    tol: float | None
    fit_intercept: bool
    intercept_scaling: float
    solver: str
    max_iter: int
    multi_class: str
    link: str | links.Link
    firth: bool
    backend: str

    coef_: Any
    intercept_: np.ndarray
    result_: Fit | None
    _training: _Training | None = None
    _needs_float64 = False

    @property
    def model_(self) -> Logistic:
        """The coefficients as a `jlogit.Logistic`, for the functional calls."""
        check_is_fitted(self)
        return self._fitted_model

    @property
    def _fitted_model(self) -> Logistic:
        coef = self.coef_.toarray() if sparse.issparse(self.coef_) else self.coef_
        parts: Any = (coef.T, self.intercept_)
        if self._is_binary:
            parts = coef[0], self.intercept_.reshape(())
        is_wide = self._needs_float64 and coef.dtype == np.float64
        likelihood = self._likelihood(self._link)
        return self._named(Logistic(*parts, likelihood=likelihood, needs_float64=is_wide))

    def summary(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        weights: str | None = None,
        **options: Any,
    ) -> Summary:
        """Standard errors, tests and intervals, labelled by column and class. Print it for a table.

        Args:
            X, y, sample_weight: The training data. The estimator refers to it until it is pickled
                or copied. Only then is it needed here, or if `X` has been written to since.
            weights: "frequency" or "sampling", as in `jlogit.summary`. With a `class_weight` they
                are always sampling weights.
            options: Those of `jlogit.summary`, such as `covariance`, `groups` and `level`.
        """
        check_is_fitted(self)
        if self.result_ is None:
            raise ValueError("refit=False averages several fits; a summary needs refit=True.")
        if self.solver == "liblinear" and self.fit_intercept:
            raise ValueError(
                "solver='liblinear' penalises the intercept, which a summary cannot describe; "
                "leave solver out."
            )
        if self.class_weight is not None:
            if isinstance(weights, str) and weights == "frequency":
                raise ValueError(
                    "class_weight does not count rows, so it gives sampling weights; leave "
                    "weights out."
                )
            weights = "sampling" if weights is None else weights
        if X is not None or y is not None or sample_weight is not None:
            x, labels, weight = self._read_labelled(X, y, sample_weight, reset=False)
            indices = self._indices(labels, weight)
            weight = weight * self._class_weights(indices, weight)
        elif self._training is None:
            raise ValueError("a pickle or copy holds no training data; call summary(X, y).")
        else:
            x, indices, weight, fingerprint = self._training
            if x.shape[0] != len(indices) or _reading.fingerprint(x) != fingerprint:
                raise ValueError(
                    "the rows of X have changed since the fit; call summary(X, y) with the rows "
                    "that were fitted, or fit a copy."
                )
        options.setdefault("feature_names", self._feature_names)
        options.setdefault("class_names", self._class_names)
        with _base.rewording({"x, y, sample_weight and offset": "X, y and sample_weight"}):
            table = regression.summary(
                self.result_, x, indices, sample_weight=weight, weights=weights, **options
            )
        general = self.result_.explain(table.feature_names)
        own = self._explain(self.result_, table.feature_names, table.class_names)
        notes = tuple(own if note == general else note for note in table.notes)
        assert table.marginal_effects is not None
        effects = dataclasses.replace(table.marginal_effects, notes=notes)
        return dataclasses.replace(table, notes=notes, marginal_effects=effects)

    def sparsify(self) -> Self:
        """Store `coef_` as a SciPy sparse array."""
        check_is_fitted(self)
        self.coef_ = sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a NumPy array again."""
        self.coef_ = np.atleast_2d(self.model_.coef.T)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {key: value for key, value in state.items() if key != "_training"}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _scores(self, X: Any) -> np.ndarray:
        x = self._read_rows(X)
        scores = safe_sparse_dot(x, self.coef_.T, dense_output=True) + self.intercept_
        return scores[:, 0] if scores.shape[1:] == (1,) else scores

    def _set_model(self, model: Logistic) -> None:
        self._link = model.link
        self.coef_, self.intercept_ = _base.coef_and_intercept(model)

    def _set_result(self, result: Fit) -> None:
        self.result_ = dataclasses.replace(result, model=self._named(result.model))
        self._set_model(result.model)

    def _set_training(self, x: Any, indices: np.ndarray, weight: np.ndarray) -> None:
        self._training = _Training(x, indices, weight, _reading.fingerprint(x))
        model = self._fitted_model
        self._needs_float64 = x.dtype == np.float64 and regression.needs_float64(model, x, weight)
        if self.result_ is not None:
            model = dataclasses.replace(self.result_.model, needs_float64=self._needs_float64)
            self.result_ = dataclasses.replace(self.result_, model=model)

    def _more_penalty(self) -> str:
        """How to strengthen the penalty, in the arguments that this estimator reads."""
        raise NotImplementedError

    def _explain(
        self, result: Fit, features: Sequence[str] = (), classes: Sequence[str] = ()
    ) -> str:
        """`Fit.explain`, with the remedies in this estimator's terms."""
        features, classes = features or self._feature_names, classes or self._class_names
        if result.status == Status.EMPTY_CLASS:
            names = [classes[k] for k in np.flatnonzero(result.empty_classes).tolist()]
            return (
                f"no finite estimate exists: no row of positive weight has the class "
                f"{_base.listed(names)}, whose probability is therefore zero."
            )
        firth = ", or set firth=True" * (self._is_binary and self.solver != "liblinear")
        terms = {
            r"max_steps \(in an estimator, max_iter\)": "max_iter",
            "strengthen the penalty": self._more_penalty(),
            r"Add a penalty on them \(.*\)": f"To bound them, {self._more_penalty()}{firth}",
        }
        return _base.reworded(result.explain(features), terms)

    def _why_binary(self) -> str | None:
        causes = {
            f"firth=True; leave firth out and {self._more_penalty()}": self.firth,
            "solver='liblinear'; leave solver out": self.solver == "liblinear",
            "multi_class='ovr'; leave multi_class out": self.multi_class == "ovr",
        }
        found = (cause for cause, applies in causes.items() if applies)
        return next(found, _base.binary_link(self.link))

    def _options(self) -> Options:
        checks.choice("solver", self.solver, _OWN_SOLVERS + _PEER_SOLVERS)
        checks.choice("multi_class", self.multi_class, ("auto", "multinomial", "ovr"))
        if self.multi_class == "multinomial" and self._is_binary:
            raise ValueError(
                "multi_class='multinomial' on two classes is the binary model with C doubled, "
                "under an L2 penalty; leave multi_class out."
            )
        is_liblinear = self.solver == "liblinear"
        if chosen(self.dual) and not is_liblinear:
            raise ValueError("dual=True belongs to solver='liblinear'; leave dual out.")
        if self.firth and is_liblinear:
            raise ValueError("firth=True needs an unpenalised intercept; leave solver out.")
        scaling = _base.number(
            "intercept_scaling", chosen(self.intercept_scaling, 1), 0, above=True
        )
        return Options(
            likelihood=self._likelihood(_base.read_link(self.link)),
            fit_intercept=bool(self.fit_intercept),
            firth=bool(self.firth),
            solver=self.solver if self.solver in _OWN_SOLVERS else "auto",
            stopping=_base.stopping(self.tol, self.max_iter),
            constant=scaling if is_liblinear and self.fit_intercept else None,
            backend=self.backend,
        )

    def _l1_ratios(self, name: str, given: list[Any] | None) -> list[float]:
        """The shares of L1 that `penalty` and the argument `name` ask for together."""
        penalty = checks.choice("penalty", self.penalty, _PENALTIES)
        ratios = [0.0] if given is None else [_base.number(name, ratio, 0, 1) for ratio in given]
        if not ratios or (penalty == "elasticnet" and given is None):
            raise ValueError(f"{name} is missing; give the share of L1, from 0 to 1.")
        if penalty not in ("auto", "deprecated", "elasticnet"):
            if given is not None and any(ratio != (penalty == "l1") for ratio in ratios):
                # It opens as scikit-learn's does, so that a filter for that one catches it.
                status.warn(
                    f"{name} parameter is only used when penalty is 'elasticnet' or left out, so "
                    f"penalty={penalty!r} overrides {name}.",
                    UserWarning,
                )
            ratios = [float(penalty == "l1")]
        if self.firth and any(ratios):
            remedy = "leave penalty out" if penalty == "l1" else f"set {name} to 0"
            raise ValueError(f"firth=True does not combine with an L1 penalty; {remedy}.")
        return ratios


def chosen(value: Any, default: Any = None) -> Any:
    """`default` in place of the words that mark a changing default in scikit-learn's classes."""
    return default if isinstance(value, str) and value in ("warn", "deprecated") else value


def reciprocal(values: Any) -> Any:
    """`C` from `alpha` or the reverse. An infinite `C` is an `alpha` of zero."""
    with np.errstate(divide="ignore"):
        return np.divide(1.0, values)
