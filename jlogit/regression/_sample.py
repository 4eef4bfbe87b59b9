"""The data behind a summary: checked, in float64 on the host, and matched against the fit."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit import _data
from jlogit._core import checks
from jlogit._core.arrays import ArrayLike, resolution
from jlogit._core.backend import HostArray
from jlogit._matrix import MatrixLike, is_sparse, to_scipy
from jlogit.likelihoods import Likelihood
from jlogit.regression._covariance import Matrix
from jlogit.regression._folds import group_indices
from jlogit.regression._result import Fit
from jlogit.regression._row_terms import Terms

MAX_PARAMETERS = 5_000
_FLOAT64 = np.dtype(np.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """The `kept` rows, of positive weight. `eps` is the relative rounding of `x` as given."""

    x: Matrix
    y: HostArray
    weight: np.ndarray
    offset: HostArray
    groups: np.ndarray | None
    eps: float
    class_names: tuple[str, ...]
    kept: np.ndarray


def read(
    likelihood: Likelihood,
    x: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None,
    groups: ArrayLike | None,
    fit_intercept: bool = False,
) -> Sample:
    x = to_scipy(x) if is_sparse(x) else _data.table(x)
    count, features = x.shape
    size = (features + fit_intercept) * math.prod(likelihood.score_shape)
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"the model has {size:,} pairs of a column and a score, and summary inverts a matrix "
            f"of that size; its limit is {MAX_PARAMETERS:,}. Refit on fewer columns."
        )
    eps = resolution(x)
    x = scipy.sparse.csr_matrix(x, dtype=float, copy=True) if is_sparse(x) else np.asarray(x, float)
    given = _data.read(likelihood, np.zeros((count, 0)), y, sample_weight, offset)
    given = jax.tree.map(np.asarray, given)
    dataclasses.replace(given, x=given.x if is_sparse(x) else x).raise_cause(likelihood, _FLOAT64)
    rows = given.encoded(likelihood, _FLOAT64)[0]
    kept = np.flatnonzero(rows.weight)
    if len(kept) == 0:
        raise ValueError("no row has a positive weight; pass the data that was fitted.")
    x = x if len(kept) == count else x[kept]
    checks.finite("x.data", x.data if is_sparse(x) else None, _FLOAT64)
    if groups is not None:
        groups = group_indices(groups, count, kept)
        if not groups.any():
            raise ValueError("groups holds one group; clustered errors need at least two.")
    names = likelihood.class_names(given.y[kept])
    return Sample(x, rows.y[kept], rows.weight[kept], rows.offset[kept], groups, eps, names, kept)


def names(argument: str, given: Any, default: Sequence[str]) -> tuple[str, ...]:
    if given is None:
        return tuple(default)
    if isinstance(given, str) or len(given) != len(default):
        raise ValueError(f"{argument} must be a sequence of {len(default)} names.")
    return tuple(map(str, given))


def check_was_fitted(fit: Fit, sample: Sample, params: np.ndarray, terms: Terms) -> None:
    """Raise unless `sample` reproduces the fit's objective, up to the fit's rounding."""
    coef = params[:, 1:]
    objective = -sample.weight @ terms.log_likelihood + (np.asarray(fit.l2) * coef**2).sum() / 2
    if fit.l1 is not None:
        objective += (np.asarray(fit.l1) * abs(coef)).sum()
    eps = np.finfo(fit.model.coef.dtype).eps
    shift = eps * (
        abs(sample.x) @ abs(coef).T
        + abs(params[:, 0])
        + abs(sample.offset).reshape(len(sample.y), -1)
    )
    rounding = sample.weight @ (shift * (abs(terms.gradient) + shift) + eps).sum(1)
    rounding += eps * sample.weight @ terms.magnitude
    fitted = float(fit.objective)
    if not (
        np.isfinite(objective) and abs(objective - fitted) <= 1e-4 * abs(fitted) + 2 * rounding
    ):
        raise ValueError(
            f"this is not the data that was fitted: its objective is {objective:.7g} and the "
            f"fit's is {fitted:.7g}. Pass the same x, y, sample_weight and offset as to fit."
        )
