"""Newton's method on the host, in all of a problem's parameters or on a plane among them."""

import dataclasses
from typing import Any

import numpy as np

from jlogit._core.backend import HostArray
from jlogit._core.records import record
from jlogit._matrix import Design
from jlogit._solvers import newton
from jlogit._solvers.loss import RowLoss
from jlogit._solvers.preconditioners import placeholder
from jlogit._solvers.problem import Problem
from jlogit._solvers.progress import Solution, Start


def descend(problem: Problem, params: HostArray, tol: HostArray, max_steps: HostArray) -> Solution:
    """From `params`, with the whole Hessian at each step and with no sample of the rows."""
    is_ready: HostArray = np.False_
    start = Start(params, problem.scores(params), None, placeholder(problem, full=True), is_ready)
    return newton.minimise(problem, start, tol=tol, max_steps=max_steps, factor_cost=1)


def on_plane(problem: Problem, origin: HostArray, basis: np.ndarray, l2: HostArray) -> Problem:
    """`problem` for the parameters ``origin + basis @ u``, as one in ``u`` with the ridge `l2`."""
    loss = problem.loss
    design: Any = _Plane(problem.design, basis, origin.shape)
    restricted = _PlaneLoss(loss.y, loss.weight, loss.likelihood, inner=loss)
    return Problem(design, restricted, problem.scores(origin), l2 * np.ones_like(basis[0]))


@dataclasses.dataclass(frozen=True)
class _Plane:
    """What Newton's method asks of a design."""

    inner: Design
    basis: HostArray
    inner_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], self.basis.shape[1]

    @property
    def gram_rows(self) -> int:
        return self.inner.gram_rows

    def matvec(self, params: HostArray) -> HostArray:
        return self.inner.matvec((self.basis @ params).reshape(self.inner_shape))

    def rmatvec(self, values: HostArray) -> HostArray:
        return self.inner.rmatvec(values).ravel() @ self.basis


@record
class _PlaneLoss(RowLoss):
    inner: RowLoss = dataclasses.field(kw_only=True)

    def inside_loop(self, carried: HostArray) -> "_PlaneLoss":
        return self

    def identify(self, params: HostArray) -> HostArray:
        return params

    def hessian(
        self, curvature: HostArray, design: Any, l2: HostArray, is_tied: HostArray
    ) -> HostArray:
        zeros: HostArray = np.zeros(design.inner_shape)
        whole = self.inner.hessian(curvature, design.inner, zeros, zeros > 0)
        return design.basis.T @ whole @ design.basis + np.diag(l2)
