"""An unpenalised fit's likelihood as a function of all its parameters, to maximise on planes.

The columns are replaced by an orthonormal basis of their span. So no parameter is redundant, and
nearly collinear columns cost the solver nothing. Firth's term changes only by a constant.
"""

from typing import NamedTuple

import numpy as np

from jlogit import links
from jlogit._core.backend import HostArray, xp
from jlogit._matrix import Dense, WithShared
from jlogit._solvers.loss import RowLoss
from jlogit._solvers.problem import Problem
from jlogit.likelihoods import Bernoulli
from jlogit.regression import _firth, _restricted
from jlogit.regression._covariance import Information, Matrix, Parameters
from jlogit.regression._fit import MAX_STEPS
from jlogit.regression._fitted import Fitted
from jlogit.regression._row_terms import Terms
from jlogit.regression._sets import SetLoss

_MAX_ENTRIES = 2**28
_LOG_CONCAVE = links.logit, links.probit, links.cloglog
_TOLERANCE, _ROUND, _MAX_ROUNDS = 1e-8, 8, 25
# A search ends at the first `error`, and its point counts as a minimum below the second.
_SETTLED, _LEVEL = 1e-6, 1e-3


class Point(NamedTuple):
    """Flat parameters, minus the log-likelihood there with any Firth's term, and its gradient."""

    params: np.ndarray
    value: float
    gradient: np.ndarray
    # The slope on the plane that was searched. Under separation a minimum may be as far away as the
    # parameters are long, so it is multiplied by that.
    error: float

    @property
    def is_minimum(self) -> bool:
        return self.error < _LEVEL


class Surface:
    """Minus the log-likelihood, in the coefficients of `columns` and any shared parameters.

    Attributes:
        columns: The basis, a row for each of the sample's.
        directions: Orthonormal columns that span the changes of the parameters which matter.
        null: Parameters that predict about the classes' frequencies.
    """

    def __init__(self, fitted: Fitted) -> None:
        require_likelihood(fitted)
        self._fitted, sample, likelihood = fitted, fitted.sample, fitted.likelihood
        self._span = span(fitted, sample.x, fitted.fit.fit_intercept)
        self.columns = self._span.design.z @ self._span.root
        design = Dense(self.columns, None, None, intercept=False)
        shared, weight = likelihood.num_shared, fitted.weight
        loss = RowLoss(sample.y, weight, likelihood)  # pyright: ignore[reportArgumentType]
        zeros: HostArray = np.zeros((*likelihood.coef_shape, shared + design.shape[1]))
        self.problem = Problem(
            WithShared(design, shared) if likelihood.has_thresholds else design,
            loss if fitted.sets is None else SetLoss.of(fitted.sets, sample.y, weight),
            likelihood.lift(sample.offset.T),
            zeros,
        )
        is_concave = likelihood.num_outcomes is not None and likelihood.link in _LOG_CONCAVE
        self.is_convex = is_concave and not fitted.fit.firth
        self.directions = self.moving(np.eye(design.shape[1]))
        constants = likelihood.null_scores(loss.class_weights()) * fitted.fit.fit_intercept
        self.null = self._nearest(np.ravel(constants) - fitted.offsets)

    def coordinates(self, values: np.ndarray) -> np.ndarray:
        """Those in `columns` of the nearest vectors to the columns of `values`."""
        weighted = self.columns.T * self._fitted.weight
        return np.linalg.solve(weighted @ self.columns, weighted @ values)

    def moving(self, coordinates: np.ndarray) -> np.ndarray:
        """The `directions` of the model that has only the columns with these `coordinates`."""
        likelihood, basis = self._fitted.likelihood, np.linalg.qr(coordinates)[0]
        if likelihood.ignores_shift:
            differences = likelihood.contrasts(xp.eye(likelihood.num_classes), 1)
            return np.kron(np.linalg.qr(differences)[0], basis)
        shared = likelihood.num_shared
        result = np.pad(basis, ((shared, 0), (shared, 0)))
        result[:shared, :shared] = np.eye(shared)
        return result

    def _nearest(self, scores: np.ndarray) -> np.ndarray:
        shared = self._fitted.likelihood.num_shared
        params = np.append(scores[0, :shared], self.coordinates(scores[:, shared:]).T)
        return self.directions @ (params @ self.directions)

    def shown(self) -> np.ndarray:
        """The linear map from the parameters to those in the rows of a summary."""
        fitted, root = self._fitted, self._span.root
        shared, width = fitted.likelihood.num_shared, fitted.terms.width
        jacobian = fitted.display.jacobian(self._span.design.to_raw())
        by_score = jacobian[fitted.display.is_shown.ravel()].reshape(-1, width, len(root))
        own = (by_score[:, shared:] @ root).reshape(len(by_score), -1)
        return np.hstack([by_score[:, :shared, 0], own]) @ self.directions @ self.directions.T

    def hessian(self, params: np.ndarray) -> np.ndarray:
        """The likelihood's, or a positive semi-definite stand-in."""
        problem = self.problem
        curvature = problem.loss.curvature(problem.scores(self._shaped(params)))
        return np.asarray(
            problem.loss.hessian(curvature, problem.design, problem.l2, problem.l2 > 0)
        )

    def _shaped(self, params: np.ndarray) -> HostArray:
        return params.reshape(self.problem.l2.shape)

    def log_likelihood(self, point: Point) -> float:
        """Without Firth's term."""
        return -float(
            self.problem.loss.values(self.problem.scores(self._shaped(point.params))).sum()
        )

    def best(self) -> Point:
        """The fit, finished in float64."""
        fitted = self._fitted
        point = self.lowest(self._nearest(fitted.scores - fitted.offsets), self.directions)
        return point if point.is_minimum else self.lowest(self.null, self.directions)

    def lowest(self, start: np.ndarray, basis: np.ndarray) -> Point:
        """The least value, or its limit under separation, on the plane ``start + basis @ u``."""
        problem, point = self.problem, self._point(start, basis)
        if self._fitted.fit.firth and _SETTLED < point.error < np.inf:
            end = _firth.descend(problem, self._shaped(start), _TOLERANCE, MAX_STEPS, basis)
            return self._point(np.asarray(end.params), basis)
        for count in range(_MAX_ROUNDS):
            if not _SETTLED < point.error < np.inf:
                break
            # Where scores saturate, the Hessian is singular and Newton's method stalls. A ridge
            # about the last point bounds the move, and fades with the slope (a proximal step).
            ridge = np.linalg.norm(point.gradient @ basis) / (1 + np.linalg.norm(point.params))
            ridge *= self._fitted.diverges or count > 0
            plane = _restricted.on_plane(problem, self._shaped(point.params), basis, ridge)
            step = _restricted.descend(plane, 0 * plane.l2, _TOLERANCE, _ROUND).params
            last, point = point, self._point(point.params + basis @ step, basis)
            if ridge and not (point.value < last.value or point.error < last.error / 2):
                break
        return point

    def _point(self, flat: np.ndarray, basis: np.ndarray) -> Point:
        problem, params = self.problem, self._shaped(flat)
        scores = problem.scores(params)
        value, gradient = problem.value(params, scores), problem.gradient(params, scores)
        if self._fitted.fit.firth:
            value = value - _firth.log_prior(problem, scores)
            gradient = problem.pull_back(_firth.row_gradient(problem, scores), params)
        gradient = np.ravel(gradient)
        reach = 1 + self._fitted.diverges * np.linalg.norm(flat)
        is_finite = np.isfinite(float(value))
        error = float(reach * np.linalg.norm(gradient @ basis)) if is_finite else np.inf
        return Point(flat, float(value), gradient, error)


def span(fitted: Fitted, x: Matrix, fit_intercept: bool) -> Information:
    """An information whose `root` makes the columns of `x`, and any intercept's, orthonormal."""
    rows, features = x.shape
    if rows * features > _MAX_ENTRIES:
        raise ValueError(
            f"{fitted.call} works on a dense copy of x, and {rows:,} rows x {features:,} features "
            f"are past its limit of {_MAX_ENTRIES:,} entries; use Wald tests and intervals."
        )
    free = np.array([[fit_intercept, *[True] * features]])
    parameters = Parameters(free, np.zeros(features), fit_intercept, fitted.sample.eps)
    flat = Terms(Bernoulli(), np.zeros((rows, 1)), np.zeros(rows))
    return Information(x, fitted.weight, flat, parameters)


def require_likelihood(fitted: Fitted) -> None:
    """Raise unless the fit maximises a likelihood whose ratios are chi-squared, or Firth's."""
    fit = fitted.fit
    if any(np.asarray(penalty).any() for penalty in (fit.l2, fit.l1)):
        raise ValueError(
            f"{fitted.call} needs a fit without l1 or l2: a penalised estimate does not maximise "
            "the likelihood. Refit without the penalty, or with firth=True."
        )
    if fitted.is_sampled:
        raise ValueError(
            f"{fitted.call} needs a likelihood, and a sum under sampling weights is none. Use "
            "Wald tests and intervals or, if the weights are counts, pass weights='frequency'."
        )
    fitted.require_optimum()
    if fit.firth:
        fitted.check_was_fitted()
