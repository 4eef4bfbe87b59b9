"""What `LogisticRegression` and `LogisticRegressionCV` share: options, prediction, the summary."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import Tags
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.validation import check_is_fitted

from jlogit import links, regression
from jlogit.regression import Fit, Logistic, Status, Summary
from jlogit.sklearn import _base
from jlogit.sklearn._discriminative import Discriminative
from jlogit.sklearn._problem import Options

_OWN_SOLVERS = ("auto", "newton", "cg")
_PEER_SOLVERS = ("lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga")
# "deprecated" is scikit-learn's own default, so that its get_params() can be passed on.
_PENALTIES = ("auto", "l1", "l2", "elasticnet", None, "none", "deprecated")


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

    coef_: Any
    intercept_: np.ndarray
    result_: Fit | None
    _training: tuple[Any, np.ndarray, np.ndarray] | None = None

    @property
    def model_(self) -> Logistic:
        """The coefficients as a `jlogit.Logistic`, for the functional calls."""
        check_is_fitted(self)
        coef = self.coef_.toarray() if sparse.issparse(self.coef_) else self.coef_
        parts: Any = (coef.T, self.intercept_)
        if self._num_classes is None:
            parts = coef[0], self.intercept_.reshape(())
        return Logistic(*parts, link=self._link)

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
                or copied, and only then is it needed here.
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
            x, labels = self._read_labelled(X, y, reset=False)
            indices, weight = self._indices(labels), _base.read_weights(sample_weight, len(labels))
            weight = weight * self._class_weights(indices, weight)
        elif self._training is None:
            raise ValueError("a pickle or copy holds no training data; call summary(X, y).")
        else:
            x, indices, weight = self._training
        options.setdefault("feature_names", self._feature_names)
        options.setdefault("class_names", self._class_names)
        with _base.rewording({"x, y, sample_weight and offset": "X, y and sample_weight"}):
            table = regression.summary(
                self.result_, x, indices, sample_weight=weight, weights=weights, **options
            )
        general = self.result_.explain(table.feature_names)
        own = self._explain(self.result_, table.feature_names, table.class_names)
        notes = tuple(own if note == general else note for note in table.notes)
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

    def _more_penalty(self) -> str:
        """How to strengthen the penalty, in the arguments that this estimator reads."""
        raise NotImplementedError

    def _explain(
        self, result: Fit, features: Sequence[str] = (), classes: Sequence[str] = ()
    ) -> str:
        """`Fit.explain`, with the remedies in this estimator's terms."""
        features, classes = features or self._feature_names, classes or self._class_names
        match int(result.status):
            case Status.MAX_STEPS:
                return (
                    f"did not converge in {result.num_steps} steps; raise max_iter or "
                    f"{self._more_penalty()}."
                )
            case Status.SEPARATED:
                names = [features[j] for j in np.flatnonzero(result.separating_features).tolist()]
                takes_firth = self._num_classes is None and self.solver != "liblinear"
                return (
                    f"no finite estimate exists: the classes are separated along "
                    f"{_base.listed(names)}, so the coefficients grow without limit. To bound "
                    f"them, {self._more_penalty()}{', or set firth=True' * takes_firth}."
                )
            case Status.EMPTY_CLASS:
                names = [classes[k] for k in np.flatnonzero(result.empty_classes).tolist()]
                return (
                    f"no finite estimate exists: no row of positive weight has the class "
                    f"{_base.listed(names)}, whose probability is therefore zero."
                )
            case _:
                return result.explain(features)

    def _why_binary(self) -> str | None:
        causes = {
            f"firth=True; leave firth out and {self._more_penalty()}": self.firth,
            "solver='liblinear'; leave solver out": self.solver == "liblinear",
            "multi_class='ovr'; leave multi_class out": self.multi_class == "ovr",
        }
        found = (cause for cause, applies in causes.items() if applies)
        return next(found, _base.binary_link(self.link))

    def _options(self) -> Options:
        _base.choice("solver", self.solver, _OWN_SOLVERS + _PEER_SOLVERS)
        _base.choice("multi_class", self.multi_class, ("auto", "multinomial", "ovr"))
        if self.multi_class == "multinomial" and self._num_classes is None:
            raise ValueError(
                "multi_class='multinomial' on two classes is the binary model with C doubled, "
                "under an L2 penalty; leave multi_class out."
            )
        is_liblinear = self.solver == "liblinear"
        if self.dual and not is_liblinear:
            raise ValueError("dual=True belongs to solver='liblinear'; leave dual out.")
        if self.firth and is_liblinear:
            raise ValueError("firth=True needs an unpenalised intercept; leave solver out.")
        scaling = _base.number("intercept_scaling", self.intercept_scaling, 0, above=True)
        return Options(
            num_classes=self._num_classes,
            link=_base.read_link(self.link),
            fit_intercept=bool(self.fit_intercept),
            firth=bool(self.firth),
            solver=self.solver if self.solver in _OWN_SOLVERS else "auto",
            tol=None if self.tol is None else _base.number("tol", self.tol, 0),
            max_steps=_base.count("max_iter", self.max_iter),
            constant=scaling if is_liblinear and self.fit_intercept else None,
        )

    def _l1_ratios(self, name: str, given: list[Any] | None) -> list[float]:
        """The shares of L1 that `penalty` and the argument `name` ask for together."""
        penalty = _base.choice("penalty", self.penalty, _PENALTIES)
        ratios = [0.0] if given is None else [_base.number(name, ratio, 0, 1) for ratio in given]
        if not ratios or (penalty == "elasticnet" and given is None):
            raise ValueError(f"{name} is missing; give the share of L1, from 0 to 1.")
        if penalty not in ("auto", "deprecated", "elasticnet"):
            if given is not None and any(ratio != (penalty == "l1") for ratio in ratios):
                # It opens as scikit-learn's does, so that a filter for that one catches it.
                warnings.warn(
                    f"{name} parameter is only used when penalty is 'elasticnet' or left out, so "
                    f"penalty={penalty!r} overrides {name}.",
                    stacklevel=3,
                )
            ratios = [float(penalty == "l1")]
        if self.firth and any(ratios):
            remedy = "leave penalty out" if penalty == "l1" else f"set {name} to 0"
            raise ValueError(f"firth=True does not combine with an L1 penalty; {remedy}.")
        return ratios


def reciprocal(values: Any) -> Any:
    """`C` from `alpha` or the reverse. An infinite `C` is an `alpha` of zero."""
    with np.errstate(divide="ignore"):
        return np.divide(1.0, values)
