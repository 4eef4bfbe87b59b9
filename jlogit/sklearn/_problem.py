"""One table on the device, to be fitted under any weights and penalties by one compiled program."""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jlogit import links, regression
from jlogit.regression import Fit, Logistic, Status
from jlogit.regression._model import class_shape
from jlogit.sklearn import _padding
from jlogit.sklearn._base import check_two_classes, listed, on_host, precision

# Under a trace `fit` reports by status alone, which leaves the warning to the estimator.
_fit = jax.jit(
    regression.fit, static_argnames=["num_classes", "link", "fit_intercept", "firth", "solver"]
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `jlogit.fit`.

    Attributes:
        constant: If given, the intercept is the coefficient of a column of this value, and is
            penalised like any other, as in LIBLINEAR.
    """

    num_classes: int | None
    link: links.Link
    fit_intercept: bool
    firth: bool
    solver: str
    tol: float | None
    max_steps: int
    constant: float | None


class Problem:
    """Rows and class indices, padded and moved to the device once."""

    def __init__(self, x: Any, y: np.ndarray, options: Options) -> None:
        self._options, self._dtype, self._features = options, x.dtype, x.shape[1]
        if options.constant is not None:
            column = np.full((len(y), 1), options.constant, x.dtype)
            x = sparse.hstack([x, column], "csr") if sparse.issparse(x) else np.hstack([x, column])
        self._labels, self._width = y, x.shape[1]
        rows, columns = _padding.padded_shape(x)
        # An empty column would make the determinant in Firth's penalty zero.
        self._shape = rows, self._width if options.firth else columns
        with precision(x.dtype):
            self._data = jax.device_put(
                (_padding.padded(x, *self._shape), _padding.extended(y, rows))
            )

    def zero_model(self) -> Logistic:
        classes = class_shape(self._options.num_classes)
        zeros: Any = np.zeros((self._features, *classes)), np.zeros(classes)
        return Logistic(*zeros, link=self._options.link)

    def fit(self, weight: np.ndarray, C: float, l1_ratio: float, init: Logistic | None) -> Fit:
        """The fit to the real rows and columns, in NumPy arrays."""
        check_two_classes(self._labels, weight)
        options, (rows, columns) = self._options, self._shape
        with precision(self._dtype):
            result = _fit(
                *self._data,
                # A penalty holds the empty columns at zero and keeps the Hessian regular.
                l2=_padding.extended(np.full(self._width, (1 - l1_ratio) / C), columns, fill=1),
                l1=l1_ratio / C if l1_ratio / C > 0 else None,
                sample_weight=_padding.extended(weight, rows),
                init=None if init is None else self._padded_model(init),
                fit_intercept=options.fit_intercept and options.constant is None,
                num_classes=options.num_classes,
                link=options.link,
                firth=options.firth,
                solver=options.solver,
                tol=options.tol,
                max_steps=options.max_steps,
            )
        result = on_host(result)
        if result.status == Status.INVALID_INPUT:
            raise ValueError(f"the fit overflows {self._dtype}; rescale X, C or the weights.")
        return self._trimmed(result)

    def _padded_model(self, model: Logistic) -> Logistic:
        coef = _padding.extended(model.coef, self._shape[1]).astype(self._dtype)
        intercept = np.asarray(model.intercept, self._dtype)
        if self._options.constant is not None:
            coef[self._features] = intercept / self._options.constant
            intercept = np.zeros_like(intercept)
        return dataclasses.replace(model, coef=coef, intercept=intercept)

    def _trimmed(self, result: Fit) -> Fit:
        real, constant, model = slice(self._features), self._options.constant, result.model
        intercept = model.intercept if constant is None else model.coef[real.stop] * constant
        return dataclasses.replace(
            result,
            model=dataclasses.replace(
                model, coef=model.coef[real], intercept=np.asarray(intercept)
            ),
            separating_features=result.separating_features[real],
            l2=result.l2[real],
            l1=None if result.l1 is None else result.l1[real],
            fit_intercept=self._options.fit_intercept,
        )


def explain(result: Fit, feature_names: list[str], class_names: list[str]) -> str:
    """`Fit.explain`, with the remedies in the estimators' terms."""
    match int(result.status):
        case Status.MAX_STEPS:
            return f"did not converge in {result.num_steps} steps; raise max_iter or lower C."
        case Status.SEPARATED:
            names = [feature_names[j] for j in np.flatnonzero(result.separating_features)]
            firth = ", or firth=True" if result.model.num_classes is None else ""
            return (
                f"no finite estimate exists: the classes are separated along {listed(names)}, so "
                f"the coefficients grow without limit. Use a finite C{firth}."
            )
        case Status.EMPTY_CLASS:
            names = [class_names[k] for k in np.flatnonzero(result.empty_classes)]
            return (
                f"no finite estimate exists: no row of positive weight has the class "
                f"{listed(names)}, whose probability tends to zero."
            )
        case _:
            return result.explain(feature_names)
