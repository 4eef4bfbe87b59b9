"""Profile-likelihood intervals.

An end lies where the likelihood-ratio test of the parameter just rejects. The root of that test's
statistic is nearly straight in the parameter, and each restricted fit gives its slope as a Lagrange
multiplier. So Newton's method, kept within a bracket, finds an end in three or four fits.
"""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jlogit._core import status
from jlogit._core.arrays import ArrayLike
from jlogit._core.backend import on_host
from jlogit._core.records import record, static
from jlogit._matrix import MatrixLike
from jlogit.regression import _table
from jlogit.regression._fitted import Fitted
from jlogit.regression._result import Fit
from jlogit.regression._summary import summary
from jlogit.regression._surface import Point, Surface

_MAX_FITS, _MAX_FAILURES = 100, 12
# Newton's method converges quadratically, so its step from within this distance is the last.
_NEAR = 1e-4
# While no end is in sight, the distance grows by this factor.
_GROWTH = 3
# A diverging parameter has no end if the statistic's root is still below `_FLAT` at this multiple
# of the length of the parameters where the solver stopped.
_FAR, _FLAT = 30, 0.01


@record
class ProfileIntervals:
    """Profile-likelihood intervals. They print as a table.

    Attributes:
        estimate: As in `Summary.parameters`. It is infinite if one end is, and NaN if both are.
        lower, upper: Infinite where the data sets no bound, as under separation; NaN for a
            parameter that is not identified.
        has_odds: Whether the link is logit.
    """

    estimate: Float[np.ndarray, " parameters"]
    lower: Float[np.ndarray, " parameters"]
    upper: Float[np.ndarray, " parameters"]
    parameter_names: tuple[str, ...] = static()
    level: float = static()
    has_odds: bool = static()
    notes: tuple[str, ...] = static()

    def to_dict(self, *, odds_ratios: bool = False) -> dict[str, Any]:
        """The columns "name", "estimate", "lower" and "upper", and any odds ratios."""
        columns = {"estimate": self.estimate, "lower": self.lower, "upper": self.upper}
        odds = _table.odds(columns, self.has_odds) if odds_ratios else {}
        return {"name": list(self.parameter_names), **columns, **odds}

    def to_frame(self, *, odds_ratios: bool = False) -> Any:
        """`to_dict` as a frame of pandas, indexed by name."""
        return _table.as_frame(self.to_dict(odds_ratios=odds_ratios))

    def __repr__(self) -> str:
        return _table.as_text(*self._parts())

    def _repr_html_(self) -> str:
        return _table.as_html(*self._parts())

    def _parts(self) -> tuple[list[str], list[_table.Block], Sequence[str]]:
        rows = [["", "estimate", *_table.headings("", self.level)[-2:], ""]]
        for name, *values in zip(*self.to_dict().values(), strict=True):
            rows.append([name, *map(_table.cell, values), ""])
        return ["Profile-likelihood intervals"], [rows], self.notes


@on_host()
def profile_intervals(
    fit: Fit,
    x: MatrixLike,
    y: ArrayLike,
    *,
    parameters: str | Sequence[str] | None = None,
    sample_weight: ArrayLike | None = None,
    weights: str | None = None,
    offset: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    reference_class: int = 0,
    level: float = 0.95,
) -> ProfileIntervals:
    """The values of each parameter that a likelihood-ratio test does not reject, as R's `confint`.

    They are better than Wald's in small samples, and hold under separation. A Firth fit's are
    those of its penalised likelihood. Each parameter costs about seven short fits on the host.

    Args:
        parameters: Names, as for `wald_test`. By default all.

    The other arguments are those of `summary`.

    Raises:
        ValueError: For an L1 or L2 penalty, sampling weights, or a fit that stopped short.

    Warns:
        ConvergenceWarning: If an end was not found. It is then NaN.

    Examples:
        >>> import jlogit
        >>> x, y = [[0], [0], [0], [0], [1], [1], [1], [1]], [1, 0, 0, 0, 1, 1, 1, 0]
        >>> found = profile_intervals(jlogit.fit(x, y), x, y, parameters="x0")
        >>> found.lower.round(2), found.upper.round(2)
        (array([-0.74]), array([6.04]))
    """
    shared: dict[str, Any] = {"weights": weights, "reference_class": reference_class}
    table = summary(
        *(fit, x, y),
        sample_weight=sample_weight,
        offset=offset,
        strata=strata,
        feature_names=feature_names,
        class_names=class_names,
        level=level,
        marginal_effects=False,
        **shared,
    )
    fitted = Fitted("profile_intervals", fit, x, y, sample_weight, offset, strata, **shared)
    surface, names = Surface(fitted), table.parameter_names
    wanted = list(range(len(names))) if parameters is None else table.positions(parameters)
    best, shown = surface.best(), surface.shown()
    target = -statistics.NormalDist().inv_cdf((1 - level) / 2)
    # A diverging fit has no curvature to go by.
    near = surface.null if fitted.diverges else best.params
    directions = surface.directions
    hessian = directions.T @ surface.hessian(near) @ directions
    covariance = directions @ np.linalg.pinv(hessian, hermitian=True) @ directions.T

    ends, lost = np.full((len(wanted), 2), np.nan), []
    for i, j in enumerate(wanted):
        if table.marks[j] in (_table.NOT_IDENTIFIED, _table.CONSTANT):
            continue
        length, may_diverge = np.linalg.norm(shown[j]), table.marks[j] == _table.SEPARATED
        for k, side in enumerate((-1, 1)):
            normal = side * shown[j] / length
            distance = _distance(surface, best, normal, covariance, target, may_diverge)
            ends[i, k] = shown[j] @ best.params + side * length * distance
        lost += [names[j]] * bool(np.isnan(ends[i]).any())
    notes = {
        "these profile Firth's penalised likelihood.": fit.firth,
        "the data is separated, and sets no bound where an end is infinite.": np.isinf(ends).any(),
        f"the restricted fits of {', '.join(lost)} did not converge, so an end is NaN.": lost,
    }
    if lost:
        status.warn(list(notes)[-1])
    estimate = np.where(np.isinf(ends).any(1), ends.sum(1), table.parameters[wanted])
    return ProfileIntervals(
        estimate,
        *ends.T,
        parameter_names=tuple(names[j] for j in wanted),
        level=level,
        has_odds=table.odds_ratio is not None,
        notes=tuple(note for note, applies in notes.items() if applies),
    )


def _distance(
    surface: Surface,
    best: Point,
    normal: np.ndarray,
    covariance: np.ndarray,
    target: float,
    may_diverge: bool,
) -> float:
    """How far along the unit vector `normal` the statistic's root reaches `target`."""
    across = np.linalg.qr((normal @ surface.directions)[:, None], "complete")[0][:, 1:]
    plane, variance = surface.directions @ across, normal @ covariance @ normal
    far = _FAR * (np.linalg.norm(best.params) + np.sqrt(variance))
    # The other parameters start on the line through the last two solutions.
    tangent = first_tangent = covariance @ normal / variance
    last, reached = best, 0.0
    inside, outside, distance, failures = 0.0, np.inf, target * np.sqrt(variance), 0
    for _ in range(_MAX_FITS if best.is_minimum else 0):
        point = surface.lowest(last.params + (distance - reached) * tangent, plane)
        root = np.sqrt(2 * np.maximum(point.value - best.value, 0))
        if not (point.is_minimum or root < _FLAT):
            if (failures := failures + 1) > _MAX_FAILURES:
                break
            distance = (distance + reached) / 2
            continue
        if may_diverge and root < _FLAT and distance > far:
            return np.inf
        tangent = (point.params - last.params) / (distance - reached)
        last, reached = point, distance
        inside, outside = (distance, outside) if root < target else (inside, distance)
        distance += (target - root) * root / (point.gradient @ normal)
        if abs(root - target) < _NEAR * target:
            start = surface.null + normal @ (point.params - surface.null) * first_tangent
            other = point if surface.is_convex else surface.lowest(start, plane)
            if not other.value < point.value - _FLAT:
                return distance
            # The search had followed a local minimum.
            last, tangent, inside, outside = other, first_tangent, reached, np.inf
            distance = reached + np.sqrt(variance)
        elif root < _FLAT or not inside < distance < min(outside, _GROWTH * reached):
            distance = min((inside + outside) / 2, _GROWTH * reached)
    return np.nan
