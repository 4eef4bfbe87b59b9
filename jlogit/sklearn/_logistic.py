"""`LogisticRegression`."""

from typing import Any, Self

import numpy as np
from scipy import sparse

from jlogit import links
from jlogit._core import status
from jlogit.regression import Fit, Logistic
from jlogit.sklearn import _base
from jlogit.sklearn._linear import LinearClassifier, chosen, reciprocal
from jlogit.sklearn._problem import Training, has_failed


class LogisticRegression(LinearClassifier):
    """Binary or softmax regression, with the arguments and attributes of scikit-learn's.

    Minimises ``C * sum(weight * nll) + (1 - l1_ratio)/2 * |coef|^2 + l1_ratio * |coef|_1``. Float32
    input gives float32 results, and any other float64.

    Args:
        penalty: "l1", "l2" or None override `l1_ratio`; "auto" and "elasticnet" follow it.
        C: The inverse of the penalty's strength; ``np.inf`` for none.
        alpha: ``1 / C``, in its place, as from scikit-learn 1.10.
        l1_ratio: The share of the penalty that is L1.
        dual: Accepted with ``solver="liblinear"``, where it leaves the optimum as it is.
        tol: Stop after a step that gains less than this many nats, as in `jlogit.fit`.
        fit_intercept: If false, the intercept is zero.
        intercept_scaling: With ``solver="liblinear"``, the value of the intercept's column.
        class_weight: "balanced" or a weight for each label, which multiplies `sample_weight`.
        random_state: Has no effect: the fit draws no random numbers.
        solver: "auto", "newton" or "cg", as in `jlogit.fit`. scikit-learn's names mean "auto",
            and "liblinear" also penalises the intercept, as it does there.
        max_iter: The limit on Newton steps.
        multi_class: For older scripts: "ovr" on two classes, or "multinomial" on more.
        verbose: Print how the fit ended.
        warm_start: Start from `coef_` and `intercept_`, whether fitted or set by hand.
        n_jobs: Has no effect: XLA manages the threads.
        link: For two classes: "logit", "probit", "cloglog", "cauchit" or a `jlogit.links.Link`.
        firth: Add Firth's penalty, for two classes. Set ``C=np.inf`` for that penalty alone.
        backend: "auto", "numpy" or "jax", as in `jlogit.fit`.

    Attributes:
        classes_: The sorted labels. Of two, the second is the positive class.
        coef_: Shape ``(1, features)`` for two classes, else ``(classes, features)``.
        intercept_: Shape ``(1,)`` or ``(classes,)``.
        n_iter_: The number of Newton steps, shape ``(1,)``.
        result_: The `jlogit.Fit`, with its status and objective.

    Examples:
        >>> x, y = [[0]] * 4 + [[1]] * 4, ["yes", "no", "no", "no", "yes", "yes", "yes", "no"]
        >>> model = LogisticRegression(C=np.inf).fit(x, y)
        >>> model.predict([[1]]).tolist(), model.summary().std_err.coef.round(3).tolist()
        (['yes'], [1.633])
    """

    def __init__(
        self,
        penalty: str | None = "auto",
        *,
        C: float = 1.0,
        alpha: float | None = None,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float | None = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = None,
        solver: str = "auto",
        max_iter: int = 100,
        multi_class: str = "auto",
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
        link: str | links.Link = "logit",
        firth: bool = False,
        backend: str = "auto",
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.multi_class = multi_class
        self.verbose = verbose
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.link = link
        self.firth = firth
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to an array, a sparse matrix or a data frame, with labels of any one type.

        Warns:
            ConvergenceWarning: With the cause, such as the columns that separate the classes.
        """
        # The default of 0 cannot be told from a choice, so overriding it is not worth a warning.
        is_default = self.l1_ratio is None or (self.l1_ratio == 0 and self.penalty == "l1")
        (l1_ratio,) = self._l1_ratios("l1_ratio", None if is_default else [self.l1_ratio])
        C = self._inverse_strength(l1_ratio)
        x, indices, weight = self._read_training(X, y, sample_weight)
        weight = weight * self._class_weights(indices, weight)
        problem = Training(x, indices, self._options())

        init = self._start(problem.zero_model()) if self.warm_start else None
        result = problem.fit(weight, C, l1_ratio, init)
        self._set_fit(result)
        self._set_training(x, indices, weight)

        if has_failed(result):
            _base.warn(self._explain(result))
        elif self.verbose:
            print(self._explain(result))
        return self._fitted()

    def _set_fit(self, result: Fit) -> None:
        self._set_result(result)
        self.n_iter_ = np.array([result.num_steps], np.int32)

    def _start(self, zero: Logistic) -> Logistic:
        """`coef_` and `intercept_` as a model, or `zero` if they are not of its shape."""
        coef: Any = getattr(self, "coef_", ())
        coef = np.atleast_2d(coef.toarray() if sparse.issparse(coef) else coef).T
        intercept = np.ravel(getattr(self, "intercept_", 0))
        outputs = zero.intercept.size
        if coef.shape != (len(zero.coef), outputs) or intercept.size not in (1, outputs):
            return zero
        if not (np.isfinite(coef).all() and np.isfinite(intercept).all()):
            raise ValueError("coef_ or intercept_ is not finite; reset it or leave warm_start out.")
        parts: Any = coef.reshape(zero.coef.shape), np.resize(intercept, zero.intercept.shape)
        return Logistic(*parts, likelihood=zero.likelihood)

    def _more_penalty(self) -> str:
        remedy = "use a smaller, finite C" if self.alpha is None else "raise alpha"
        return f"leave penalty out and {remedy}" if self.penalty in (None, "none") else remedy

    def _inverse_strength(self, l1_ratio: float) -> float:
        """The `C` in force, with scikit-learn's warnings of the arguments that this ignores."""
        C = chosen(self.C, 1)
        if self.penalty in (None, "none"):
            if C != 1 or self.alpha is not None:
                name = "C" if self.alpha is None else "alpha"
                message = f"Setting penalty=None will ignore the {name} and l1_ratio parameters"
                status.warn(message, UserWarning)
            return np.inf
        if self.alpha is None:
            C = _base.number("C", C, 0, above=True)
        elif C != 1:
            raise ValueError("alpha is 1 / C; set only one of them.")
        else:
            C = float(reciprocal(_base.number("alpha", self.alpha, 0)))
        if np.isinf(C) and 0 < l1_ratio < 1 and self.penalty != "elasticnet":
            status.warn(
                "l1_ratio parameter is only used when penalty is 'elasticnet', and an infinite C "
                "leaves no penalty.",
                UserWarning,
            )
        return C
