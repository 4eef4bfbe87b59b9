"""One table, to be fitted under any weights and penalties: in NumPy, or by one compiled program."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jlogit import regression
from jlogit._core import buckets
from jlogit._matrix import aligned_empty, padding
from jlogit.likelihoods import Likelihood
from jlogit.regression import Fit, Logistic, Status
from jlogit.sklearn import _empty_classes
from jlogit.sklearn._base import precision, rewording

# A sparse table past this width gets many empty columns: its vocabulary changes from fold to fold.
_VOCABULARY = 512
_TERMS = {
    "use l2 instead": "leave firth out and use an L2 penalty",
    "check num_classes, or use jlogit.fit_batches": "fit fewer rows, or merge rare classes",
}


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `jlogit.fit`.

    Attributes:
        constant: If given, the intercept is the coefficient of a column of this value, and is
            penalised like any other, as in LIBLINEAR.
    """

    likelihood: Likelihood
    fit_intercept: bool
    firth: bool
    solver: str
    stopping: tuple[np.ndarray | None, np.ndarray]
    constant: float | None
    backend: str


class Training:
    """Rows and class indices. If their fits compile, they are padded and moved only once."""

    def __init__(self, x: Any, y: np.ndarray, options: Options) -> None:
        self._options, self._dtype, self._features = options, x.dtype, x.shape[1]
        self._x = x
        if options.constant is not None:
            column = np.full((len(y), 1), options.constant, x.dtype)
            x = sparse.hstack([x, column], "csr") if sparse.issparse(x) else np.hstack([x, column])
        self._labels, self._table = y, x

    @functools.cached_property
    def _on_device(self) -> Any:
        """The table with rows and columns added, so that a search's folds share one program."""
        x, is_sparse = self._table, sparse.issparse(self._table)
        rows = buckets.bucket(x.shape[0], 32 if is_sparse else max(x.shape[1], 256))
        if not is_sparse:
            result = aligned_empty((rows, x.shape[1]), x.dtype)
            result[: len(x)], result[len(x) :] = x, x[0]
            return jax.device_put(result)
        # An empty column would make the determinant in Firth's penalty zero.
        width = x.shape[1]
        step = (
            1 if self._options.firth else 8 if width <= _VOCABULARY else 1 << width.bit_length() - 2
        )
        return padding.bucketed(x, rows, -(-width // step) * step)

    def zero_model(self) -> Logistic:
        likelihood = self._options.likelihood
        coef = np.zeros((self._features, *likelihood.coef_shape))
        return Logistic(coef, np.zeros(likelihood.coef_shape), likelihood=likelihood)

    def fit(self, weight: np.ndarray, C: float, l1_ratio: float, init: Logistic | None) -> Fit:
        """The fit to the real rows and columns, in NumPy arrays. See `has_failed`."""
        likelihood = self._options.likelihood
        kept = _empty_classes.has_weight(self._labels, weight, likelihood.num_outcomes or 0)
        if kept.all() or not self._has_free_intercept:
            return self._solve(self._labels, likelihood, weight, C, l1_ratio, init)
        if kept.sum() == 1:
            return self._of_one_class(kept, C, l1_ratio)
        result = self._solve(
            _empty_classes.renumbered(self._labels, kept),
            _empty_classes.of_kept(kept, likelihood),
            weight,
            C,
            l1_ratio,
            None if init is None else _empty_classes.narrowed(init, kept),
        )
        top_scores = (self._x @ result.model.coef + result.model.intercept[None, :]).max(1)
        status: Any = np.array(Status.EMPTY_CLASS if result.converged else result.status, np.int32)
        return dataclasses.replace(
            result,
            model=_empty_classes.widened(result.model, kept, min(top_scores.min(), 0)),
            status=status,
            empty_classes=~kept,
        )

    @property
    def _has_free_intercept(self) -> bool:
        return self._options.fit_intercept and self._options.constant is None

    def _of_one_class(self, kept: np.ndarray, C: float, l1_ratio: float) -> Fit:
        options, features, dtype = self._options, self._features, self._dtype
        if options.firth:
            raise ValueError(
                "the rows of positive weight hold only one class; leave firth out to predict it."
            )
        fields: dict[str, Any] = {
            "objective": np.zeros((), dtype),
            "status": np.array(Status.EMPTY_CLASS, np.int32),
            "num_steps": np.zeros((), np.int32),
            "separating_features": np.zeros(features, bool),
            "empty_classes": ~kept,
            "l2": np.full(features, (1 - l1_ratio) / C, dtype),
            "l1": np.full(features, l1_ratio / C, dtype) if l1_ratio / C > 0 else None,
        }
        model = _empty_classes.certain(kept, features, options.likelihood, dtype)
        return Fit(model, **fields, fit_intercept=True, firth=False)

    def _solve(
        self,
        y: Any,
        likelihood: Likelihood,
        weight: np.ndarray,
        C: float,
        l1_ratio: float,
        init: Logistic | None,
    ) -> Fit:
        options, x, l1 = self._options, self._table, l1_ratio / C
        given = x, (), likelihood, options.backend
        is_small = regression.stays_on_host(*given, has_l1=l1 > 0, firth=options.firth)
        with precision(self._dtype), rewording(_TERMS):
            x = x if is_small else self._on_device
            y, weight = (buckets.padded(part, x.shape[0]) for part in (y, weight))
            task = regression.make_task(
                likelihood, x, y, weight, None, self._has_free_intercept, options.firth
            )
            # A penalty holds the empty columns at zero and keeps the Hessian regular.
            l2 = buckets.padded(np.full(self._table.shape[1], (1 - l1_ratio) / C), x.shape[1], 0, 1)
            result = regression.attempt(
                task,
                l2,
                np.array(l1) if l1 > 0 else None,
                None if init is None else self._padded_model(init, x.shape[1]),
                options.solver,
                *options.stopping,
                "numpy" if is_small else "jax",
            )
        with np.errstate(over="ignore"):
            result = jax.tree.map(lambda leaf: _in_dtype(leaf, self._dtype), result)
        if result.status == Status.INVALID_INPUT:
            raise ValueError(
                f"the fit overflows {self._dtype}; rescale X, the penalty or the weights."
            )
        return self._trimmed(result)

    def _padded_model(self, model: Logistic, columns: int) -> Logistic:
        coef = buckets.padded(model.coef, columns).astype(self._dtype)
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


def _in_dtype(leaf: Any, dtype: np.dtype) -> np.ndarray:
    return np.array(leaf, {"f": dtype, "i": np.int32}.get(leaf.dtype.kind))


def has_failed(result: Fit) -> bool:
    """Whether a `Training` fell short of its optimum. With an empty class that is a limit."""
    return int(result.status) not in (Status.CONVERGED, Status.EMPTY_CLASS)
