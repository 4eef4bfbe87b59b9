"""Wald and likelihood-ratio tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit._core import checks
from jlogit._core.arrays import ArrayLike
from jlogit._core.backend import on_host
from jlogit._core.records import record, static
from jlogit._matrix import MatrixLike
from jlogit.regression._covariance import Matrix
from jlogit.regression._fitted import Fitted, check_fit
from jlogit.regression._result import Fit
from jlogit.regression._surface import Surface, require_likelihood, span
from jlogit.regression._table import Summary, check_summary, positions, wrapped

# Below this eigenvalue of their correlations, rounding takes the third digit of a Wald statistic.
_SINGULAR = 1e-12
# A column is in the span of others if this share of its length is left, or so many roundings.
_NESTED, _NESTED_ROUNDINGS = 1e-6, 1e3
_FLOAT64 = np.dtype(np.float64)


@record
class HypothesisTest:
    """A test whose statistic is chi-squared under the hypothesis. It prints as a line of text.

    Attributes:
        degrees_of_freedom: The number of independent restrictions. With none, `p_value` is NaN.
        kind: "Wald", "likelihood-ratio" or "penalised likelihood-ratio".
        notes: Cautions.
        log_likelihood, deviance, aic, bic: Those of the restricted fit, as in `Summary`; NaN for
            a Wald test.
    """

    statistic: float
    degrees_of_freedom: int
    p_value: float
    kind: str = static()
    notes: tuple[str, ...] = static(())
    log_likelihood: float = np.nan
    deviance: float = np.nan
    aic: float = np.nan
    bic: float = np.nan

    def __repr__(self) -> str:
        line = (
            f"{self.kind[0].upper()}{self.kind[1:]} test: chi-squared = {self.statistic:.5g}, "
            f"df = {self.degrees_of_freedom}, p = {self.p_value:.4g}"
        )
        return "\n".join([line, *wrapped(self.notes)])


def wald_test(
    summary: Summary, hypothesis: str | Sequence[str] | ArrayLike, *, value: ArrayLike = 0.0
) -> HypothesisTest:
    """Test coefficients, or linear combinations of them, with a summary's covariance.

    Args:
        summary: The result of `summary`. With a robust or clustered one, the test is so too.
        hypothesis: One or more of its `parameter_names` or `feature_names`. A softmax model's
            feature stands for its coefficients in all classes. Or a matrix with a row for each
            restriction and a column for each of `parameter_names`.
        value: What the coefficients or combinations equal under the hypothesis: one number, or
            one for each.

    Raises:
        ValueError: If a coefficient involved has no standard error, the restrictions contradict
            each other, or their covariance is singular.

    Examples:
        >>> import jlogit
        >>> x, y = [[0], [0], [0], [0], [1], [1], [1], [1]], [1, 0, 0, 0, 1, 1, 1, 0]
        >>> wald_test(jlogit.summary(jlogit.fit(x, y), x, y), "x0")
        Wald test: chi-squared = 1.8104, df = 1, p = 0.1785
    """
    check_summary(summary)
    names = summary.parameter_names
    if np.asarray(hypothesis).dtype.kind in "UO":
        matrix = np.eye(len(names))[summary.positions(hypothesis)]
    else:
        matrix = np.atleast_2d(np.asarray(checks.real("hypothesis", hypothesis), float))
    if matrix.shape[1:] == (len(names),):
        is_lacking = matrix.any(0) & np.isnan(summary.covariance.diagonal())
        for j in np.flatnonzero(is_lacking)[:1]:
            raise ValueError(
                f"{names[j]!r} has no standard error ({summary.marks[j] or 'no convergence'}), so "
                "it has no Wald test. Under separation, use likelihood_ratio_test."
            )
    return _wald(summary.parameters, summary.covariance, matrix, value, summary.notes)


def _wald(
    estimate: np.ndarray,
    covariance: np.ndarray,
    matrix: np.ndarray,
    value: ArrayLike,
    notes: tuple[str, ...],
) -> HypothesisTest:
    """The test of ``matrix @ parameters == value``. Repeated restrictions count once."""
    target = np.asarray(checks.real("value", value), float)
    checks.finite("hypothesis", matrix, _FLOAT64)
    checks.finite("value", target, _FLOAT64)
    if matrix.shape[1:] != estimate.shape or not matrix.any():
        raise ValueError(
            f"hypothesis has shape {matrix.shape}; give names, or rows of {len(estimate)} numbers "
            "in the order of parameter_names, not all zero."
        )
    if target.shape not in ((), matrix.shape[:1]):
        raise ValueError(f"value has shape {target.shape}; give one number, or {len(matrix)}.")
    used = np.flatnonzero(matrix.any(0))
    covariance = covariance[np.ix_(used, used)]
    if not (covariance.diagonal() > 0).all():
        raise ValueError("a coefficient in the hypothesis has no standard error.")
    # In units of standard errors, ranks do not depend on the columns' units.
    std_err = np.sqrt(covariance.diagonal())
    rows = matrix[:, used] * std_err
    lengths = np.where(rows.any(1), np.linalg.norm(rows, axis=1), 1)
    left, sizes, right = np.linalg.svd(rows / lengths[:, None], full_matrices=False)
    left, sizes, right = (part[sizes > _SINGULAR] for part in (left.T, sizes, right))
    target = target / lengths
    if np.linalg.norm(target - left @ target @ left) > _NESTED * np.linalg.norm(target):
        raise ValueError("the restrictions contradict each other; check hypothesis and value.")
    distance = right @ (estimate[used] / std_err) - left @ target / sizes
    values, vectors = np.linalg.eigh(right @ (covariance / np.outer(std_err, std_err)) @ right.T)
    if values[0] < _SINGULAR:
        raise ValueError(
            "the covariance of these restrictions is singular, as with fewer clusters than "
            "restrictions or with nearly collinear columns. Test fewer, or centre the columns."
        )
    return chi_squared_test(((distance @ vectors) ** 2 / values).sum(), len(values), "Wald", notes)


@on_host()
def likelihood_ratio_test(
    fit: Fit,
    x: MatrixLike,
    y: ArrayLike,
    *,
    drop: int | str | Sequence[int | str] | None = None,
    nested: tuple[Fit, MatrixLike] | None = None,
    sample_weight: ArrayLike | None = None,
    weights: str | None = None,
    offset: ArrayLike | None = None,
    strata: ArrayLike | None = None,
) -> HypothesisTest:
    """Test a fit against a smaller model of the same rows. It holds under separation too.

    For a Firth fit both models keep the larger one's penalty, as in R's `logistf`.

    Args:
        drop: Columns of `x`, by number or name, whose coefficients are zero in the smaller model.
        nested: In place of `drop`, the smaller model's fit and its `x`. Each of those columns must
            be a combination of the larger model's. Labels, weights and offsets are shared.

    The other arguments are those of `summary`.

    Raises:
        ValueError: For fits of different rows, models that are not nested, an L1 or L2 penalty,
            sampling weights, or a fit that stopped short.

    Examples:
        >>> import jlogit
        >>> x, y = [[0], [0], [0], [0], [1], [1], [1], [1]], [1, 0, 0, 0, 1, 1, 1, 0]
        >>> likelihood_ratio_test(jlogit.fit(x, y), x, y, drop=0)
        Likelihood-ratio test: chi-squared = 2.093, df = 1, p = 0.148
    """
    if (drop is None) == (nested is None):
        raise ValueError(
            "give either drop, the columns to test, or nested, a smaller fit and its x."
        )
    data = y, sample_weight, offset, strata
    fitted = Fitted("likelihood_ratio_test", fit, x, *data, weights=weights)
    surface = Surface(fitted)
    if nested is None:
        kept = np.delete(np.arange(fitted.sample.x.shape[1]), _columns(drop, fitted))
        smaller = fitted.sample.x[:, kept], fit.fit_intercept
    else:
        smaller = _smaller(nested, fitted, data)
    basis = span(fitted, *smaller)
    columns = basis.design.z @ basis.root
    coordinates = surface.coordinates(columns)
    missed = fitted.weight @ (columns - surface.columns @ coordinates) ** 2
    allowed = max(_NESTED, _NESTED_ROUNDINGS * fitted.sample.eps) ** 2 * fitted.weight @ columns**2
    if nested is not None and (missed > allowed).any():
        raise ValueError(
            "the models are not nested: the one in nested has a column or an intercept that is no "
            "combination of the other's. Pass the larger fit first, and rows in the same order; "
            "or compare the summaries' aic."
        )
    plane = surface.moving(coordinates)
    best, restricted = surface.best(), surface.lowest(plane @ (surface.null @ plane), plane)
    if not (best.is_minimum and restricted.is_minimum):
        raise ValueError("the restricted fit did not converge; rescale x, or clip its outliers.")
    size = surface.directions.shape[1] - plane.shape[1]
    notes = {
        "the models are the same: the other columns span those that were left out.": size == 0,
        "the data is separated, and the chi-squared distribution is then only a rough guide; "
        "Firth's test is the safer one.": fitted.diverges,
    }
    return chi_squared_test(
        max(2 * (restricted.value - best.value), 0) if size else 0,
        size,
        "penalised " * fit.firth + "likelihood-ratio",
        tuple(note for note, applies in notes.items() if applies),
        **fitted.measures(surface.log_likelihood(restricted), plane.shape[1]),
    )


def chi_squared_test(
    statistic: float, size: int, kind: str, notes: tuple[str, ...], **measures: float
) -> HypothesisTest:
    p_value = float(scipy.special.chdtrc(size, statistic)) if size else np.nan
    return HypothesisTest(float(statistic), size, p_value, kind, notes, **measures)


def _columns(drop: Any, fitted: Fitted) -> list[int]:
    names, found = fitted.feature_names(), []
    for column in drop if np.ndim(drop) else [drop]:
        if isinstance(column, bool | np.bool_):
            raise ValueError("drop holds flags; give the columns' numbers or names.")
        if isinstance(column, str):
            found += positions(column, names)
        else:
            found.append(checks.count("a column in drop", column, 0, len(names) - 1))
    if not found:
        raise ValueError("drop is empty; give the columns to test.")
    return found


def _smaller(nested: Any, larger: Fitted, data: tuple) -> tuple[Matrix, bool]:
    """The columns of a fit that can be compared with `larger`, and whether it has an intercept."""
    if not (isinstance(nested, tuple | list) and len(nested) == 2):
        raise ValueError("nested must be a pair: the smaller fit, and the x that it was fitted to.")
    fit, x = nested
    check_fit(larger.call, fit, x)
    kinds = [(type(one), one.model.likelihood, one.firth) for one in (fit, larger.fit)]
    if kinds[0] != kinds[1]:
        raise ValueError("the fits differ in their likelihood, in firth or in being conditional.")
    if (rows := np.shape(x)[:1]) != (larger.num_rows,):
        raise ValueError(
            f"the fits are of different rows: nested has {sum(rows)} and x has {larger.num_rows}. "
            "Fit both to the rows that are complete in all columns."
        )
    try:
        fitted = Fitted(larger.call, fit, x, *data, weights=larger.weights)
        require_likelihood(fitted)
    except ValueError as error:
        raise ValueError(f"in nested, {error}") from None
    return fitted.sample.x, fit.fit_intercept
