"""`BayesianLogisticRegression`."""

import dataclasses
import warnings
from typing import Any, Self

import jax
import numpy as np
from scipy import sparse, special
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jlogit import ConvergenceWarning, _data, bayes, links, online
from jlogit._core import checks, dispatch, status
from jlogit._core.backend import on_host
from jlogit._gaussian import belief as beliefs
from jlogit._matrix import as_sparse, less, shifted
from jlogit.sklearn import _base

# A diagonal stream centres every column if there are at most this many, as dense rows of this
# width cost little, and if the means rest on at least this many rows.
_FEW_COLUMNS, _ENOUGH_ROWS = 256, 16
# A sparse table of at most this many cells is centred as a dense one.
_FEW_CELLS = 1 << 17
# Up to this many weights, the default stream keeps a full covariance behind a diagonal posterior.
_FEW_WEIGHTS = 256
_NARROWER = "standardise the columns or lower prior_scale"
_TERMS = {
    "max_steps": "max_iter",
    "narrow the prior": "lower prior_scale",
    "rescale x": "rescale X",
}


class BayesianLogisticRegression(_base.Classifier):
    """Binary or softmax regression with a Gaussian posterior, from one batch or from a stream.

    Predictions are averaged over the posterior, so they are less extreme than those of `coef_`.

    The intercept's prior is on the score of the average row, as in rstanarm, so a column need not
    be centred. That average is of the rows given to `fit`, or to the first `partial_fit`. All
    attributes are for the columns as given.

    Args:
        prior_scale: The prior standard deviation of the coefficients, in the columns' own units:
            one number, or one per feature. Its square corresponds to `C`.
        intercept_scale: That of the intercept of the centred columns; by default `prior_scale`.
        fit_intercept: If false, the intercept is zero.
        link: As in `LogisticRegression`.
        covariance: "full"; or for wide data "diagonal", which ignores correlations, or "low_rank",
            which keeps the 32 strongest directions of them.
        method: How `fit` finds the Gaussian: "svi" or "laplace".
        learner: The `jlogit.online` learner behind `partial_fit`. By default ``online.svi()``,
            which for a diagonal covariance of up to 256 weights keeps a full one privately. Wider
            diagonal and low-rank ones get ``online.adf()``, which needs the rows in random order.
        tol: `fit` stops when a step would gain fewer nats than this.
        max_iter: The limit on its steps.

    Attributes:
        coef_, intercept_: The posterior means, shaped as in `LogisticRegression`.
        coef_std_, intercept_std_: The posterior standard deviations.
        posterior_: The `jlogit.bayes.Belief`.
        log_evidence_: The estimate of ``log P(y | X)`` by `fit`. `partial_fit` adds each new row's
            weighted log-probability before it was learned.
        n_iter_: The steps that `fit` took.

    Examples:
        >>> model = BayesianLogisticRegression().fit([[0], [0], [1], [1]], [0, 0, 1, 0])
        >>> lower, upper = model.coef_interval()
        >>> bool(lower[0, 0] < 0 < upper[0, 0])
        True
    """

    # The model is fitted and evaluated on the columns less `_origin`, where `_centred` is its
    # posterior. A stream runs on the columns less `_stream_origin`. None stands for zero.
    _origin: np.ndarray | None
    _stream_origin: np.ndarray | None
    _centred: bayes.Belief | None

    def __init__(
        self,
        prior_scale: Any = 1.0,
        *,
        intercept_scale: float | None = None,
        fit_intercept: bool = True,
        link: str | links.Link = "logit",
        covariance: str = "full",
        method: str = "svi",
        learner: online.Learner | None = None,
        tol: float | None = None,
        max_iter: int = 500,
    ) -> None:
        self.prior_scale = prior_scale
        self.intercept_scale = intercept_scale
        self.fit_intercept = fit_intercept
        self.link = link
        self.covariance = covariance
        self.method = method
        self.learner = learner
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the posterior of these rows under the prior, forgetting any earlier ones."""
        method = checks.choice("method", self.method, ["svi", "laplace"])
        x, indices, weight = self._read_training(X, y, sample_weight)
        with _base.precision(x.dtype):
            prior = self._prior(x.dtype)
            bayes.check_table_size(prior, x.shape)
            self._set_origins(x, weight)
            # Unlike the public calls, this one leaves the warning to the estimator.
            result = bayes.approximate(
                jax.random.key(0) if method == "svi" else None,
                prior,
                _data.read(prior.likelihood, self._less_origin(x), indices, weight, converts=False),
                *_base.stopping(self.tol, self.max_iter),
            )
            if np.isnan(float(result.log_evidence)):
                raise ValueError(f"the scores overflow {x.dtype}; rescale X or prior_scale.")
            self._set_posterior(result.posterior, self._origin)
        self.log_evidence_, self.n_iter_ = float(result.log_evidence), int(result.num_steps)
        self._stream = None
        if not result.converged:
            _base.warn(_base.reworded(result.explain(), _TERMS))
        return self._fitted()

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn more rows, in order, after `fit` or from the prior. A bad batch changes nothing.

        Args:
            classes: Every label that may appear. Needed on the first call if `y` lacks some.
        """
        if self.__sklearn_is_fitted__():
            if classes is not None and not np.array_equal(np.unique(classes), self.classes_):
                raise ValueError(f"classes differs from the earlier {self._class_names}.")
            x, labels, weight = self._read_labelled(X, y, sample_weight, reset=False)
            indices = self._indices(labels, weight)
        else:
            x, indices, weight = self._read_training(X, y, sample_weight, classes)
            with _base.precision(x.dtype):
                prior = self._prior(x.dtype)
                self._set_origins(x, weight)
                self._set_posterior(prior, self._stream_origin)
            self.log_evidence_, self.n_iter_, self._stream = 0.0, 0, None

        if sparse.issparse(x) and (beliefs.is_full(self.posterior_) or self._is_joint()):
            bayes.check_table_size(self.posterior_, x.shape, "pass fewer rows at a time")
            x = x.toarray()
        if self._stream_origin is not None:
            x = shifted(x, self._stream_origin).astype(x.dtype, copy=False)
        # The learner's warnings name its own arguments, so they are held back and reworded.
        with _base.precision(self.coef_.dtype), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            learner, state = self._stream or self._start()
            state, info = learner.update(state, x, indices, sample_weight=weight)
            if len(skipped := np.flatnonzero(info.skipped)):
                raise ValueError(f"row {skipped[0]} overflows {self.coef_.dtype}; rescale X.")
            posterior = learner.posterior(state)
            if self.posterior_.is_diagonal and beliefs.is_full(posterior):
                found = dispatch.in_numpy(beliefs.mean_field, posterior)
                posterior = jax.tree.map(lambda leaf: leaf.astype(self.coef_.dtype), found)
            self._set_posterior(posterior, self._stream_origin)
        self._stream = _base.on_host((learner, state))
        self.log_evidence_ -= float(weight @ np.asarray(info.log_loss))
        self._fitted()
        for warning in caught:
            if issubclass(warning.category, ConvergenceWarning):
                row = np.argmin(info.converged)
                _base.warn(f"the update at row {row} did not converge; {_NARROWER}.")
            else:
                status.warn(str(warning.message), warning.category)
        return self

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log of each class's probability, averaged over the posterior."""
        return self._by_rows(_log_probs, X)

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The ends of each probability's central credible interval, shaped like `predict_proba`."""
        lower, upper = self._by_rows(bayes.credible_interval, X, level=level)
        if lower.ndim == 2:
            return lower, upper
        return np.stack([1 - upper, lower], 1), np.stack([1 - lower, upper], 1)

    def coef_interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The ends of each coefficient's central credible interval, shaped like `coef_`."""
        check_is_fitted(self)
        return _interval(self.coef_, self.coef_std_, level)

    def intercept_interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Likewise for `intercept_`."""
        check_is_fitted(self)
        return _interval(self.intercept_, self.intercept_std_, level)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _why_binary(self) -> str | None:
        return _base.binary_link(self.link)

    def _prior(self, dtype: np.dtype) -> bayes.Belief:
        scale, intercept_scale = np.asarray(self.prior_scale, dtype), self.intercept_scale
        is_valid = ((scale >= 0) & np.isfinite(scale)).all()
        if scale.shape not in ((), (self.n_features_in_,)) or not is_valid:
            raise ValueError(
                f"prior_scale is {self.prior_scale!r}; give one finite standard deviation, or one "
                f"for each of the {self.n_features_in_} features."
            )
        if scale.ndim and intercept_scale is None and self.fit_intercept:
            raise ValueError("prior_scale has one entry per feature, so give intercept_scale too.")
        return bayes.normal_prior(
            self.n_features_in_,
            scale=scale,
            intercept_scale=None if intercept_scale is None else np.asarray(intercept_scale, dtype),
            fit_intercept=self.fit_intercept,
            likelihood=self._likelihood(_base.read_link(self.link)),
            covariance=self.covariance,
        )

    def _set_origins(self, x: Any, weight: np.ndarray) -> None:
        self._origin = self._stream_origin = None
        if not self.fit_intercept:
            return
        shares, count = weight / weight.sum(), np.count_nonzero(weight)
        means = shares @ x
        self._origin = self._stream_origin = means.astype(x.dtype)
        is_few = len(means) <= _FEW_COLUMNS and count >= _ENOUGH_ROWS
        if self.covariance != "diagonal" or is_few or self._is_joint():
            return
        # A diagonal filter pays for every column that centring fills, and is misled by a mean of
        # few rows. So only columns plainly far from zero move; those are mostly filled already.
        squares = shares @ (x.multiply(x) if sparse.issparse(x) else x**2)
        scale = np.asarray(self.prior_scale, float)
        intercept_scale = scale if self.intercept_scale is None else self.intercept_scale
        is_far = (2 * means**2 - squares) * scale**2 > (3 * intercept_scale) ** 2 / count
        self._stream_origin = np.where(is_far, means, 0).astype(x.dtype)

    def _is_joint(self) -> bool:
        """Whether a stream keeps a full covariance for a diagonal posterior."""
        if self.covariance != "diagonal" or self.learner is not None:
            return False
        classes = len(self.classes_) if len(self.classes_) > 2 else 1
        is_regular = np.all(self.prior_scale) and self.intercept_scale != 0
        return bool(is_regular) and (self.n_features_in_ + 1) * classes <= _FEW_WEIGHTS

    def _start(self) -> tuple[online.Learner, Any]:
        learner = self.learner
        if learner is None:
            learner = (
                online.svi()
                if beliefs.is_full(self.posterior_) or self._is_joint()
                else online.adf()
            )
        if not isinstance(learner, online.Learner):
            raise ValueError(f"learner is {learner!r}; give one such as jlogit.online.adf().")
        belief = self._centred or self.posterior_
        if belief.is_diagonal and self._origin is not None:
            with on_host():
                moved = beliefs.uncentred(belief, self._origin - self._stream_origin)
            belief = dataclasses.replace(moved, origin=None)
        if self._is_joint():
            with on_host():
                belief = beliefs.with_full_root(jax.tree.map(np.asarray, belief))
        # A raw key is a plain array, which the state can keep on the host.
        return learner, learner.init(jax.random.PRNGKey(0), belief)

    def _set_posterior(self, centred: bayes.Belief, origin: np.ndarray | None) -> None:
        found, dtype = dispatch.in_numpy(_as_given, centred, origin), centred.loc.dtype
        posterior, mean, std = jax.tree.map(lambda leaf: np.array(leaf, dtype), found)
        self.posterior_ = self._named(beliefs.flagged(posterior))
        self._centred, self._origin = None if origin is None else _base.on_host(centred), origin
        self.coef_, self.intercept_ = _base.coef_and_intercept(mean)
        self.coef_std_, self.intercept_std_ = _base.coef_and_intercept(std)

    def _by_rows(self, function: Any, X: Any, **options: Any) -> Any:
        x = self._read_rows(X)
        with _base.precision(self.coef_.dtype), _base.rewording(_TERMS):
            belief = self._centred or self.posterior_
            return _base.on_host(function(belief, self._less_origin(x), **options))

    def _less_origin(self, x: Any) -> Any:
        if sparse.issparse(x) and self._origin is not None:
            # On the host, a `Sparse` of any size is padded.
            x = x.toarray() if np.prod(x.shape) <= _FEW_CELLS else jax.device_get(as_sparse(x))
        return less(x, self._origin)


def _as_given(centred: bayes.Belief, origin: jax.Array | None) -> tuple[Any, ...]:
    posterior = beliefs.uncentred(centred, origin)
    return posterior, beliefs.means(posterior), beliefs.standard_deviations(posterior)


def _log_probs(belief: bayes.Belief, x: Any) -> np.ndarray:
    """`bayes.predict_log_proba`, with a column for the negative class too."""
    log_probs = np.asarray(bayes.predict_log_proba(belief, x))
    if belief.likelihood.coef_shape:
        return log_probs
    # The positive class's logarithm holds the other's probability until that underflows.
    limits = np.finfo(log_probs.dtype)
    is_lost = log_probs > -limits.tiny / limits.eps
    negative = np.log(-np.expm1(np.where(is_lost, -1, log_probs)))
    if is_lost.any():
        direct = bayes.log_likelihood(belief, x, np.zeros(len(log_probs)))
        negative = np.where(is_lost, direct, negative)
    return np.stack([negative, log_probs], 1)


def _interval(mean: np.ndarray, std: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    margin = float(special.ndtri((1 + _base.number("level", level, 0, 1)) / 2)) * std
    return mean - margin, mean + margin
