"""`KernelLogisticRegression`."""

import dataclasses
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import Tags

from jlogit import links, regression
from jlogit._core import checks, control
from jlogit.expfam import kernels
from jlogit.expfam.kernels import MAX_LANDMARKS
from jlogit.regression import Status
from jlogit.sklearn import _base, _empty_classes
from jlogit.sklearn._discriminative import Discriminative

# Under a trace the fit reports by status alone, which leaves the warning to the estimator.
_fit = control.jit(regression.fit, static_argnames=["num_classes", "link", "fit_intercept"])

# A fit holds several dense copies of a sparse table, of up to 2 GB each.
_MAX_DENSIFIED = 250_000_000

_TERMS = {
    r" on x in ": " on X in ",
    r"\bnum_features\b": "n_components",
    r"kernels\.random_fourier": "approximation='fourier'",
    r"kernels\.nystrom": "approximation='nystrom'",
}
_REMEDIES = {
    "max_steps or l2": "max_iter or lower C",
    "l2 is so small": "C is so large",
    "raise l2": "lower C",
    "Raise l2": "Lower C",
    "use float64": "give X as float64",
}


class KernelLogisticRegression(Discriminative):
    """Logistic regression whose scores are a function in a kernel's Hilbert space.

    Minimises ``C * sum(weight * nll) + |f|^2 / 2`` with `jlogit.expfam.kernels.fit`.

    Args:
        kernel: "rbf", or a `jlogit.expfam.kernels.Kernel`.
        gamma: For "rbf", the kernel is ``exp(-gamma * |u - v|^2)``. "scale" is one over the summed
            variances of the columns.
        C: The inverse of the penalty's strength.
        n_components: The number of features that approximate the kernel. None is exact, for at
            most 10,000 rows, and so is "nystrom" with one for every row.
        approximation: How those features are drawn: "nystrom" or "fourier".
        random_state: Seeds that draw.

    The other arguments are those of `LogisticRegression`.

    Attributes:
        model_: The `jlogit.expfam.kernels.KernelLogistic`.
        n_iter_: The number of Newton steps, shape ``(1,)``.
    """

    def __init__(
        self,
        kernel: str | kernels.Kernel = "rbf",
        *,
        gamma: float | str = "scale",
        C: float = 1.0,
        n_components: int | None = None,
        approximation: str = "nystrom",
        random_state: Any = None,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        link: str | links.Link = "logit",
        tol: float | None = None,
        max_iter: int = 100,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.C = C
        self.n_components = n_components
        self.approximation = approximation
        self.random_state = random_state
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.link = link
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to an array, a sparse matrix or a data frame, with labels of any one type."""
        C = _base.number("C", self.C, 0, above=True)
        if np.isinf(C):
            raise ValueError("C is inf; a kernel model needs a penalty, so give a finite C.")
        x, indices, weight = self._read_training(X, y, sample_weight)
        x = _dense(x)
        kernel, size = self._kernel(x, weight), self._num_features(len(x))
        weight = weight * self._class_weights(indices, weight)
        kept = _empty_classes.has_weight(indices, weight, len(self.classes_))
        # Without an intercept, the penalty keeps the scores of an empty class finite.
        kept |= not self.fit_intercept
        is_certain = kept.sum() == 1
        fitted = kept | is_certain
        self._link = _base.read_link(self.link)
        likelihood = self._likelihood(self._link)
        tol, max_steps = _base.stopping(self.tol, self.max_iter)
        solve = partial(
            _fit,
            num_classes=_empty_classes.of_kept(fitted, likelihood).num_classes,
            l2=1 / C,
            link=self._link,
            fit_intercept=bool(self.fit_intercept),
            tol=tol,
            max_steps=max_steps,
        )
        with _base.precision(x.dtype), _base.rewording(_TERMS):
            features = self._features(kernel, x, weight, size) if size else kernel
            y = _empty_classes.renumbered(indices, fitted)
            result = kernels.fit_with(solve, features, x, y, weight)
        result = _base.on_host(result)
        linear = result.model.linear
        if is_certain:
            # The fit has refused to run, and gives only the feature map.
            linear = _empty_classes.certain(kept, len(linear.coef), likelihood, x.dtype)
        elif result.status == Status.INVALID_INPUT:
            raise ValueError(f"the kernel is not finite and positive definite on X in {x.dtype}.")
        elif not kept.all():
            linear = _empty_classes.widened(linear, kept)
        model = dataclasses.replace(result.model, linear=linear)
        with _base.precision(x.dtype):
            model = kernels.marked(model, x, weight) if x.dtype == np.float64 else model
        self.model_ = self._named(model)
        self.n_iter_ = np.array([result.num_steps], np.int32)
        if not (result.converged or is_certain):
            _base.warn(_base.reworded(result.explain(), _REMEDIES))
        return self._fitted()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _scores(self, X: Any) -> np.ndarray:
        x = _dense(self._read_rows(X))
        with _base.precision(self.model_.linear.coef.dtype):
            return np.array(kernels.scores(self.model_, x))

    def _why_binary(self) -> str | None:
        return _base.binary_link(self.link)

    def _kernel(self, x: np.ndarray, weight: np.ndarray) -> kernels.Kernel:
        if isinstance(self.kernel, kernels.Kernel):
            if self.gamma != "scale":
                raise ValueError("gamma is for kernel='rbf'; a Kernel holds its own parameters.")
            return self.kernel.checked(x.shape[1])
        if self.kernel != "rbf":
            raise ValueError(
                f"kernel is {self.kernel!r}; give 'rbf' or a jlogit.expfam.kernels.Kernel."
            )
        if self.gamma == "scale":
            deviations = x - np.average(x, 0, weight)
            gamma = 1 / (np.average(deviations**2, 0, weight).sum() or 1)
        else:
            gamma = _base.number("gamma", self.gamma, 0, above=True)
        return kernels.RBF(np.asarray((2 * gamma) ** -0.5))

    def _num_features(self, rows: int) -> int | None:
        """The size of the approximation, or None for the exact fit."""
        kind = checks.choice("approximation", self.approximation, ("nystrom", "fourier"))
        if self.n_components is not None:
            size = checks.count("n_components", self.n_components)
            if kind == "fourier":
                return size + size % 2
            if size < rows or rows > MAX_LANDMARKS:
                return size
        if rows > MAX_LANDMARKS:
            raise ValueError(
                f"an exact kernel fit on {rows:,} rows is past the limit of {MAX_LANDMARKS:,}; "
                "set n_components, for example to 1000."
            )
        return None

    def _features(
        self, kernel: kernels.Kernel, x: np.ndarray, weight: np.ndarray, size: int
    ) -> kernels.FeatureMap:
        kernels.check_entries(len(x), size, "lower n_components")
        key = _base.read_key(self.random_state)
        if self.approximation == "nystrom":
            return kernels.nystrom(key, kernel, x, size, sample_weight=weight)
        return kernels.random_fourier(key, kernel, x, size)


def _dense(x: Any) -> np.ndarray:
    if not sparse.issparse(x):
        return x
    if x.shape[0] * x.shape[1] > _MAX_DENSIFIED:
        raise ValueError(
            f"a kernel reads dense rows, and {x.shape[0]:,} x {x.shape[1]:,} is past the limit of "
            f"{_MAX_DENSIFIED:,} entries; reduce the columns, as TruncatedSVD does."
        )
    return x.toarray()
