"""Confidence intervals for predicted probabilities, from a summary's covariance."""

import statistics

import jax
import numpy as np
from jaxtyping import Float

from jlogit import _data, links
from jlogit._core import checks
from jlogit._core.arrays import ArrayLike
from jlogit._core.backend import HostArray, on_host
from jlogit._core.records import record
from jlogit._data import frames
from jlogit._matrix import MatrixLike, is_sparse, to_scipy
from jlogit.regression._covariance import dense
from jlogit.regression._effects import delta_variance, estimated_scores, in_parameters
from jlogit.regression._model import checked_model
from jlogit.regression._table import Summary, check_summary

_BLOCK_ENTRIES = 1 << 20
_FLOAT64 = np.dtype(np.float64)


@record
class ProbabilityIntervals:
    """Probabilities with their delta-method errors and intervals, shaped as by `predict_proba`."""

    estimate: Float[np.ndarray, " rows *classes"]
    std_err: Float[np.ndarray, " rows *classes"]
    lower: Float[np.ndarray, " rows *classes"]
    upper: Float[np.ndarray, " rows *classes"]


@on_host()
def predict_interval(
    summary: Summary, x: MatrixLike, *, offset: ArrayLike | None = None, level: float | None = None
) -> ProbabilityIntervals:
    """Confidence intervals for the probabilities of new rows, which stay within 0 and 1.

    A binary model's is the Wald interval of the score, passed through the link. With several
    classes it is that of each class's log-odds. A row that rests on a coefficient without a
    standard error has NaN for its error and interval.

    Args:
        summary: The result of `summary`. With a robust or clustered one, the intervals are so too.
        level: The coverage; by default the summary's.

    Examples:
        >>> import jlogit
        >>> x, y = [[0], [0], [0], [0], [1], [1], [1], [1]], [1, 0, 0, 0, 1, 1, 1, 0]
        >>> found = predict_interval(jlogit.summary(jlogit.fit(x, y), x, y), [[1]])
        >>> found.lower.round(3), found.upper.round(3)
        (array([0.238]), array([0.966]))
    """
    check_summary(summary)
    checks.untraced("predict_interval", summary, x, offset)
    if summary.num_sets is not None:
        raise ValueError("a conditional fit has no probability for a row alone; see its summary.")
    level = float(
        checks.number("level", summary.level if level is None else level, 0, 1, above=True)
    )
    model = summary.estimate
    likelihood = model.likelihood
    likelihood.need_outcomes("predict_interval")
    frames.agreed(model.feature_names, x, "the model")
    x = to_scipy(x) if is_sparse(x) else np.asarray(_data.table(x))
    count = x.shape[0]
    checked_model("the summary's model", model, x.shape[1])
    offset = _data.read(
        likelihood, np.zeros((count, 0)), None, None, offset, has_labels=False
    ).offset
    checks.finite("x", x.data if is_sparse(x) else x, _FLOAT64)
    checks.finite("offset", offset, _FLOAT64)
    offset = np.broadcast_to(0 if offset is None else offset, (count, *likelihood.coef_shape))

    margin = -statistics.NormalDist().inv_cdf((1 - level) / 2)
    size = max(_BLOCK_ENTRIES // max(len(summary.covariance), 1), 1)
    parts = (slice(first, first + size) for first in range(0, max(count, 1), size))
    blocks = [_block(summary, dense(x[part]).astype(float), offset[part], margin) for part in parts]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *blocks)


def _block(
    summary: Summary, x: HostArray, offset: HostArray, margin: float
) -> ProbabilityIntervals:
    likelihood, scores = summary.estimate.likelihood, estimated_scores(summary, x, offset)
    if not likelihood.score_shape:
        link, spread = likelihood.link, _spread(summary, x, np.ones((1, len(x))))
        probs = link.inverse(scores)
        std_err = spread * np.nan_to_num(probs * link.derivatives(1, scores)[0])
        ends = (link.inverse(scores + side * margin * spread) for side in (-1, 1))
        return ProbabilityIntervals(*map(np.asarray, (probs, std_err, *ends)))
    log_probs = np.asarray(likelihood.log_probs(scores))
    labels: list[HostArray] = [np.full(len(x), k) for k in range(len(log_probs))]
    # The errors of the probabilities' logarithms.
    spread = np.stack([_spread(summary, x, likelihood.gradient(scores, y)) for y in labels])
    probs, rest = np.exp(log_probs), -np.expm1(log_probs)
    log_odds, width = (
        log_probs - np.log(rest),
        np.where(rest > 0, margin * spread / rest, 0 * spread),
    )
    ends = (links.logit.inverse(log_odds + side * width) for side in (-1, 1))
    return ProbabilityIntervals(*map(np.transpose, (probs, probs * spread, *ends)))


def _spread(summary: Summary, x: np.ndarray, gradient: HostArray) -> np.ndarray:
    """Each row's standard error of a quantity with this `gradient`, ``(scores, rows)``."""
    jacobian = in_parameters(summary, gradient.T, gradient.T[..., None] * x[:, None])
    return np.sqrt(delta_variance(summary, jacobian))
