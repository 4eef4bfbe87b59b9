"""The likelihood of the cases in matched sets, given their number. It runs on the host.

A set with m cases has the probability ``exp(sum of the cases' scores) / e_m``, where e_m sums that
product over all choices of m rows. With ``e[j, k]`` for k of the rows from j on,

    e[j, k] = exp(score[j]) * e[j + 1, k - 1] + e[j + 1, k].

The two terms are the odds that row j is a case when k are still to be drawn. So a set is a chain of
binary draws, and its loss, means and covariances are sums over them in which nothing cancels.
A pass takes O(rows x cases) time and memory for each set, and sets of like size go side by side.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jlogit._core.backend import HostArray
from jlogit._core.records import record
from jlogit._matrix import Design
from jlogit._solvers.loss import RowLoss
from jlogit.likelihoods import Bernoulli
from jlogit.regression._covariance import LEAST_ROUNDING

_MAX_STATES = 50_000_000


class _Batch(NamedTuple):
    """Sets side by side. One with more cases than controls draws its controls, and has `sign` -1.

    Attributes:
        rows: Shape ``(places, sets)``, with -1 past a set's end.
    """

    rows: np.ndarray
    num_drawn: np.ndarray
    sign: np.ndarray


class Sets:
    """Rows with the `index` of their set, from 0, and each set's number of `cases`."""

    def __init__(self, index: np.ndarray, cases: np.ndarray) -> None:
        self.index, self.cases, self.sizes = index, cases, np.bincount(index)
        self._order = np.argsort(index, kind="stable")
        self._starts = np.cumsum(self.sizes) - self.sizes
        self.first_rows = self._order[self._starts]
        drawn = np.minimum(cases, self.sizes - cases)
        self.is_informative = drawn > 0
        if (states := int(drawn @ self.sizes)) > _MAX_STATES:
            raise ValueError(
                f"the sets' rows x cases sum to {states:,}, past the limit of {_MAX_STATES:,}. In "
                "sets so large, jlogit.fit with a dummy for each set has nearly the same estimate."
            )
        # Within a batch, sizes and counts differ by less than a factor of two.
        kinds = np.frexp(self.sizes)[1] * 64 + np.frexp(drawn)[1]
        self.batches = []
        for kind in np.unique(kinds[self.is_informative]):
            own = np.flatnonzero(kinds == kind)
            places = np.arange(self.sizes[own].max())[:, None]
            rows = self._order.take(self._starts[own] + places, mode="clip")
            sign = np.where(drawn[own] == cases[own], 1, -1)
            self.batches.append(
                _Batch(np.where(places < self.sizes[own], rows, -1), drawn[own], sign)
            )

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return operation.reduceat(values[self._order], self._starts)

    def centred(self, x: np.ndarray, eps: float) -> np.ndarray:
        """`x` less its set's mean; zero in a set without information.

        A column that differs within a set only by the rounding `eps` of its entries is zero there.
        """
        differences = x - x[self.first_rows][self.index]
        largest = self.reduce(np.maximum, abs(x))
        varies = self.reduce(np.maximum, abs(differences)) > max(4 * eps, LEAST_ROUNDING) * largest
        means = self.reduce(np.add, differences) / self.sizes[:, None]
        return (differences - means[self.index]) * (varies & self.is_informative[:, None])[
            self.index
        ]

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Each row's chance of being a case."""
        result = (self.cases > 0)[self.index].astype(float)
        for draws in (_Draws(batch, scores) for batch in self.batches):
            drawn, left = draws.chances()
            draws.put(result, np.where(draws.sign > 0, drawn, left))
        return result


class _Draws:
    """A batch's chain at some scores. Arrays have the shape ``(places, still to draw, sets)``.

    A choice less likely than `floor` over the set's size counts as impossible.
    """

    def __init__(self, batch: _Batch, scores: np.ndarray, floor: float = 0.0) -> None:
        self.rows, self.num_drawn, self.sign = batch
        own = np.where(self.rows < 0, -np.inf, self.sign * scores[self.rows])
        log_sums = np.full((self.num_drawn.max() + 1, len(self.num_drawn)), -np.inf)
        log_sums[0] = 0
        self.log_odds = np.full((len(own), *log_sums.shape), -np.inf)
        for j in reversed(range(len(own))):
            drawn = own[j] + log_sums[:-1]
            self.log_odds[j, 1:] = np.where(drawn == -np.inf, drawn, drawn - log_sums[1:])
            log_sums[1:] = np.logaddexp(drawn, log_sums[1:])
        if floor:
            self.log_odds[abs(self.log_odds) > np.log(len(own) / floor)] *= np.inf

    def put(self, target: np.ndarray, values: np.ndarray) -> None:
        target[self.rows[self.rows >= 0]] = values[self.rows >= 0]

    def are_drawn(self, y: np.ndarray) -> np.ndarray:
        return ((y[self.rows] > 0) == (self.sign > 0)) & (self.rows >= 0)

    def log_probs(self, y: np.ndarray) -> np.ndarray:
        """That of each row's label, given the labels before it."""
        are_drawn = self.are_drawn(y)
        to_draw = self.num_drawn - are_drawn.cumsum(0) + are_drawn
        log_odds = np.take_along_axis(self.log_odds, to_draw[:, None], 1)[:, 0]
        return -np.logaddexp(0, np.where(are_drawn, -log_odds, log_odds))

    def chances(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's of being drawn and of being left. The products below need this pass first."""
        self._draw, self._leave = (1 / (1 + np.exp(side * self.log_odds)) for side in (-1, 1))
        visits = np.zeros_like(self.log_odds)
        visits[0, self.num_drawn, np.arange(len(self.num_drawn))] = 1
        for j in range(len(visits) - 1):
            visits[j + 1] = visits[j] * self._leave[j]
            visits[j + 1, :-1] += visits[j, 1:] * self._draw[j, 1:]
        self._variance = visits * self._draw * self._leave
        return (visits * self._draw).sum(1), (visits * self._leave).sum(1)

    def _effects(self, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """From the last place on, what drawing its row adds to the expected sum of drawn `values`.

        `values` has a column for each of several such sums.
        """
        to_come = np.zeros((*self.log_odds.shape[1:], values.shape[1]))
        for j in reversed(range(len(self.rows))):
            effect = values[self.rows[j]] + (to_come[:-1] - to_come[1:])
            yield j, effect
            to_come[1:] += self._draw[j, 1:, :, None] * effect

    def covariance(self, columns: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """That of the cases' sums of `columns`, added up over the sets."""
        total, weight = np.zeros((columns.shape[1],) * 2), weight[self.rows[0]]
        for j, effect in self._effects(columns):
            root = np.sqrt(weight * self._variance[j, 1:])[..., None] * effect
            total += np.tensordot(root, root, ((0, 1), (0, 1)))
        return total

    def covariance_with_labels(self, values: np.ndarray) -> np.ndarray:
        """That of the cases' sum of `values` with each row's label: the change of its chance."""
        moved = np.zeros_like(self.log_odds)
        for j, effect in self._effects(values[:, None]):
            moved[j, 1:] = self._variance[j, 1:] * effect[..., 0]
        visits, result = np.zeros_like(moved[0]), np.empty(self.rows.shape)
        for j in range(len(moved)):
            drawn, visits = visits * self._draw[j] + moved[j], visits * self._leave[j] - moved[j]
            visits[:-1] += drawn[1:]
            result[j] = drawn.sum(0)
        return result


class Covariance(NamedTuple):
    """The labels' covariance within sets, times `weight`, plus the diagonal `ridge`."""

    draws: list[_Draws]
    weight: np.ndarray
    gradient: np.ndarray
    variance: np.ndarray
    ridge: np.ndarray

    @staticmethod
    def at(
        sets: Sets, scores: np.ndarray, y: np.ndarray, weight: np.ndarray, floor: float = 0.0
    ) -> "Covariance":
        gradient, variance, ridge = np.zeros((3, len(y)))
        chains = [_Draws(batch, scores, floor) for batch in sets.batches]
        for draws in chains:
            drawn, left = draws.chances()
            draws.put(gradient, draws.sign * np.where(draws.are_drawn(y), left, -drawn))
            draws.put(variance, drawn * left)
        return Covariance(chains, weight, gradient, variance, ridge)

    def times(self, change: np.ndarray) -> np.ndarray:
        result = np.zeros_like(change)
        for draws in self.draws:
            draws.put(result, draws.covariance_with_labels(change))
        return self.weight * result + self.ridge * change

    def gram(self, columns: np.ndarray) -> np.ndarray:
        parts = (draws.covariance(columns, self.weight) for draws in self.draws)
        return sum(parts, columns.T @ (self.ridge[:, None] * columns))


@dataclasses.dataclass(frozen=True)
class _Conditional(Bernoulli):
    """What a solver needs. A set's log-likelihood is the sum of its rows' `log_prob`."""

    sets: Any = None

    def log_prob(self, scores: HostArray, y: HostArray) -> HostArray:
        result = np.zeros_like(scores)
        for draws in (_Draws(batch, scores) for batch in self.sets.batches):
            draws.put(result, draws.log_probs(y))
        return result

    def gradient(self, scores: HostArray, y: HostArray) -> HostArray:
        return self.curvature(scores, y, np.ones(len(y))).gradient

    def curvature(
        self, scores: HostArray, y: HostArray, weight: HostArray, floor: float = 0.0
    ) -> HostArray:
        exact = Covariance.at(self.sets, scores, y, weight)
        return exact._replace(ridge=floor * weight * abs(exact.gradient))

    def hessian_product(self, curvature: HostArray, change: HostArray) -> HostArray:
        return curvature.times(change)

    def hessian_diagonal(self, curvature: HostArray) -> HostArray:
        return curvature.weight * curvature.variance + curvature.ridge

    def definite(self, curvature: HostArray) -> HostArray:
        return curvature

    def retreat(self, change: HostArray, y: HostArray) -> HostArray:
        lowest_case = self.sets.reduce(np.minimum, np.where(y > 0, change, np.inf))
        return np.where(y > 0, 0, np.maximum(change - lowest_case[self.sets.index], 0))


@record
class SetLoss(RowLoss):
    """The loss of rows whose Hessian in the scores is not diagonal."""

    @staticmethod
    def of(sets: Sets, y: HostArray, weight: HostArray) -> "SetLoss":
        return SetLoss(y, weight, _Conditional(sets=sets))

    def inside_loop(self, carried: HostArray) -> "SetLoss":
        return self

    def hessian(
        self, curvature: Covariance, design: Design, l2: HostArray, is_tied: HostArray
    ) -> HostArray:
        identity: HostArray = np.eye(design.shape[1])
        return curvature.gram(np.asarray(design.matvec(identity)).T) + np.diag(l2)
