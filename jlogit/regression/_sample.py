"""The data behind a summary: checked, in float64 on the host, and matched against the fit."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # Its subpackages are slow to load, and this way load on first use.

from jlogit import _labels
from jlogit.regression import _inputs
from jlogit.regression._covariance import Matrix
from jlogit.regression._result import Fit
from jlogit.regression._row_terms import Terms

MAX_PARAMETERS = 5_000
_FLOAT64 = np.dtype(np.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """The rows of positive weight. `eps` is the relative rounding of `x` as it was given."""

    x: Matrix
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray
    groups: np.ndarray | None
    eps: float
    class_names: tuple[str, ...]


def read(fit: Fit, x: Any, y: Any, sample_weight: Any, offset: Any, groups: Any) -> Sample:
    num_classes, is_sparse = fit.model.num_classes, scipy.sparse.issparse(x)
    x = x if is_sparse else _inputs.table(x)
    rows, features = x.shape
    _inputs.model("fit.model", fit.model, features)
    size = (features + fit.fit_intercept) * (num_classes or 1)
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"the model has {size:,} parameters, and summary inverts a matrix of that size; its "
            f"limit is {MAX_PARAMETERS:,}. Refit on fewer columns."
        )
    eps = np.finfo(np.float64 if x.dtype.itemsize > 4 or x.dtype.kind in "biu" else np.float32).eps
    x = (
        scipy.sparse.csr_matrix(x, dtype=np.float64, copy=True)
        if is_sparse
        else np.asarray(x, float)
    )
    y = np.asarray(_inputs.labels(y, (rows,)))
    weight = _inputs.weights(sample_weight, (rows,))
    weight = np.ones(rows) if weight is None else np.asarray(weight, float)
    offset = _inputs.offsets(offset, (rows,), num_classes)
    offset = np.asarray(0 if offset is None else offset, float)
    _inputs.check_finite("x.data" if is_sparse else "x", x.data if is_sparse else x, _FLOAT64)
    _inputs.check_finite("offset", offset, _FLOAT64)
    _inputs.check_non_negative("sample_weight", weight, _FLOAT64)
    _labels.check_labels(y, num_classes, weight)
    kept = np.flatnonzero(weight)
    if len(kept) == 0:
        raise ValueError("no row has a positive weight; pass the data that was fitted.")

    y = y[kept]
    offset = np.broadcast_to(
        offset.reshape(rows, -1) if offset.ndim else offset, (rows, num_classes or 1)
    )
    return Sample(
        x if len(kept) == rows else x[kept],
        y.astype(int) if num_classes else np.maximum(y.astype(float), 0),
        weight[kept],
        offset[kept],
        None if groups is None else _group_indices(groups, rows, kept),
        float(eps),
        _class_names(y, num_classes),
    )


def _class_names(y: np.ndarray, num_classes: int | None) -> tuple[str, ...]:
    if num_classes is not None:
        return tuple(map(str, range(num_classes)))
    if y.dtype == bool:
        return ("False", "True")
    return ("-1", "+1") if (y < 0).any() else ("0", "1")


def _group_indices(groups: Any, rows: int, kept: np.ndarray) -> np.ndarray:
    groups = np.asarray(groups)
    if groups.shape != (rows,):
        raise ValueError(f"groups has shape {groups.shape}, expected {(rows,)}; give one per row.")
    try:
        labels, indices = np.unique(groups[kept], return_inverse=True)
        is_missing = bool((labels != labels).any())
    except TypeError:
        raise ValueError("groups mixes types or has missing values; label every row.") from None
    if is_missing:
        raise ValueError("groups has missing values; label every row.")
    if len(labels) < 2:
        raise ValueError("groups holds one group; clustered errors need at least two.")
    return indices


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
    shift = eps * (abs(sample.x) @ abs(coef).T + abs(params[:, 0]) + abs(sample.offset))
    rounding = sample.weight @ (shift * (abs(terms.gradient) + shift) + eps).sum(1)
    fitted = float(fit.objective)
    if not (np.isfinite(objective) and abs(objective - fitted) <= 1e-4 * fitted + 2 * rounding):
        raise ValueError(
            f"this is not the data that was fitted: its objective is {objective:.7g} and the "
            f"fit's is {fitted:.7g}. Pass the same x, y, sample_weight and offset as to fit."
        )
