"""Conditional logit: matched sets of cases and controls, and choices among alternatives."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jlogit import _data
from jlogit._core import checks, dispatch, status
from jlogit._core.arrays import ArrayLike, float_dtype, resolution
from jlogit._core.backend import HostArray, on_host, xp
from jlogit._core.records import record
from jlogit._core.status import Status
from jlogit._data import frames
from jlogit._matrix import MatrixLike, is_sparse, standardise, to_scipy
from jlogit._solvers import collinearity, outliers, strategy
from jlogit._solvers.problem import Problem
from jlogit.likelihoods import Bernoulli
from jlogit.regression import _precision, _restricted, _sample
from jlogit.regression._covariance import dense
from jlogit.regression._fit import MAX_STEPS
from jlogit.regression._folds import group_indices
from jlogit.regression._model import Logistic, check_model_values, checked_model
from jlogit.regression._result import Fit, advice, final_status, separating
from jlogit.regression._sample import Sample
from jlogit.regression._sets import SetLoss, Sets

_FLOAT64 = np.dtype(np.float64)


@record
class ConditionalFit(Fit):
    """The result of `fit_conditional`: a `Fit` whose model has an intercept of 0.

    Attributes:
        num_sets: The sets with a row of positive weight.
        num_uninformative: Those of them that hold only cases or only controls.
        constant_features: The columns that vary within no other set. Their coefficients cancel
            from the likelihood, and are 0.
    """

    num_sets: Int[Array, ""] = dataclasses.field(kw_only=True)
    num_uninformative: Int[Array, ""] = dataclasses.field(kw_only=True)
    constant_features: Bool[Array, " features"] = dataclasses.field(kw_only=True)

    def _explain(self, status: Status, feature_names: Sequence[str] | None = None) -> str:
        text = super()._explain(status, feature_names)
        return text.replace("the classes are separated", "cases and controls are separated in sets")


def fit_conditional(
    x: MatrixLike,
    y: ArrayLike,
    strata: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    l2: ArrayLike = 0.0,
    tol: float | None = None,
    max_steps: int | None = None,
) -> ConditionalFit:
    """Fit a logit model with an intercept for each set, conditional on each set's number of cases.

    The likelihood is exact for any number of cases, as in R's `clogit`. With one case in each set
    it is McFadden's model of a choice among the set's rows. It runs on the host in float64, and
    takes O(rows x cases x features**2) time a step. Pass `strata` to `summary` too.

    Args:
        x: Shape ``(rows, features)``, without a column of ones. A sparse one is made dense.
        y: Whether each row is a case, or was chosen: bool, 0/1 or -1/+1.
        strata: Each row's set, as a label of any sortable type. Rows may come in any order.
        sample_weight: For each row, its set's weight: 2 counts the set twice. A row of weight 0
            is left out of its set.

    The other arguments are those of `fit`.

    Raises:
        ValueError: For a bad shape or value, under a trace, or if no set is informative.

    Warns:
        ConvergenceWarning: With the cause, if the fit did not converge.
        UserWarning: With the columns that are constant within sets.

    Examples:
        Three pairs have an exposed case and one an exposed control, so the odds ratio is 3.

        >>> x, y = [[1], [0], [1], [0], [1], [0], [0], [1]], [1, 0] * 4
        >>> result = fit_conditional(x, y, [0, 0, 1, 1, 2, 2, 3, 3])
        >>> round(float(np.exp(result.model.coef)[0]), 4)
        3.0
    """
    checks.untraced("fit_conditional", x, y, strata, sample_weight, offset, l2)
    names, x = frames.names(x), x if is_sparse(x) else _data.table(x)
    dtype = float_dtype(x)
    l2 = np.asarray(checks.per_feature("l2", l2, x.shape[1]), float)
    checks.non_negative("l2", l2, _FLOAT64)
    with on_host():
        sample = _sample.read(Bernoulli(), x, y, sample_weight, offset, None)
        sample, sets = in_sets(sample, strata, x.shape[0])
        result = _solve(sample, sets, l2, *checks.stopping(tol, max_steps, MAX_STEPS))
    if int(result.status) == Status.INVALID_INPUT:
        raise ValueError("the gradient overflows float64; rescale x, offset or sample_weight.")
    model, result = result.model, dispatch.to_jax(result, dtype)
    if sample.eps < np.finfo(dtype).eps:
        model = _precision.narrowed(model, sample.x, None, sample.offset)
        result = dataclasses.replace(result, model=model)
    result = frames.attached(result, names)
    if constant := np.flatnonzero(result.constant_features).tolist():
        columns = frames.listed([names[j] for j in constant] if names else constant)
        status.warn(
            f"x is constant within every informative set in {columns}. The sets' own intercepts "
            "absorb such a column, so its coefficient has no estimate and is 0; leave it out.",
            UserWarning,
        )
    if status.has_failed(result):
        status.warn(advice(result))
    return result


@on_host()
def predict_conditional(
    model: Logistic,
    x: MatrixLike,
    strata: ArrayLike,
    *,
    y: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Float[np.ndarray, " rows"]:
    """Each row's probability of being a case, given how many its set has. It runs on the host.

    Args:
        y: Labels, from which each set's cases are counted. Without them each set has one, and the
            result is the probability that the row is chosen.

    Examples:
        >>> model = Logistic(np.log([3.0]), np.zeros(()))
        >>> predict_conditional(model, [[1], [0], [0], [0]], ["a", "a", "b", "b"]).round(2)
        array([0.75, 0.25, 0.5 , 0.5 ])
    """
    checks.untraced("predict_conditional", model, x, strata, y, offset)
    given, x = x, to_scipy(x) if is_sparse(x) else _data.table(x)
    model, count = checked_model("model", model, x.shape[1]), x.shape[0]
    frames.agreed(model.feature_names, given, "the model")
    check_model_values("model", model, _FLOAT64)
    if model.likelihood != Bernoulli():
        raise ValueError(f"model is for {model.likelihood}; pass one from fit_conditional.")
    if count == 0:
        return np.zeros(0)
    sample = _sample.read(Bernoulli(), x, np.zeros(count) if y is None else y, None, offset, None)
    index = group_indices(strata, count, sample.kept, "strata")
    sets = Sets(index, np.ones(index.max() + 1, int) if y is None else _cases(sample, index))
    centred = sets.centred(dense(sample.x), resolution(x))
    return sets.probabilities(centred @ np.asarray(model.coef, float) + sample.offset)


def in_sets(sample: Sample, strata: ArrayLike, count: int) -> tuple[Sample, Sets]:
    """The sample with its columns centred within the sets of `strata`, given for `count` rows."""
    index = group_indices(strata, count, sample.kept, "strata")
    sets = Sets(index, _cases(sample, index))
    if not sets.is_informative.any():
        raise ValueError("no set has both a case and a control; check y and strata.")
    for name, values in ("sample_weight", sample.weight), ("groups", sample.groups):
        first = sets.first_rows[index]
        if values is not None and (odd := np.flatnonzero(values != values[first])).size:
            raise ValueError(
                f"{name} differs between rows {sample.kept[first[odd[0]]]} and "
                f"{sample.kept[odd[0]]}, which are in one set; give a set's rows the same value."
            )
    offset = sets.centred(sample.offset[:, None], 0)[:, 0]
    x = sets.centred(dense(sample.x), sample.eps)
    return dataclasses.replace(sample, x=x, offset=offset), sets


def _cases(sample: Sample, index: np.ndarray) -> np.ndarray:
    if (odd := np.flatnonzero(sample.y % 1)).size:
        raise ValueError(
            f"y[{sample.kept[odd[0]]}] is {sample.y[odd[0]]}; a row of a set is a case or is not, "
            "so give each trial a row of its own."
        )
    return np.bincount(index, sample.y).astype(int)


def _solve(
    sample: Sample, sets: Sets, l2: HostArray, tol: HostArray, max_steps: HostArray
) -> ConditionalFit:
    varies = sample.x.any(0)
    if not varies.any():
        raise ValueError(
            "no column of x varies within a set that has both a case and a control, so there is "
            "nothing to fit."
        )
    l2 = np.broadcast_to(l2, varies.shape)
    weight: HostArray = sample.weight * sets.is_informative[sets.index]
    least_scale = np.sqrt(l2[varies] / weight.sum())
    design, _, scale = standardise(sample.x[:, varies], weight, least_scale, intercept=False)
    loss, ridge = SetLoss.of(sets, sample.y, weight), l2[varies] / scale / scale
    problem = Problem(design, loss, sample.offset, ridge, resolution=sample.eps)
    tol = strategy.default_tol(problem) if tol is None else tol
    solution = _restricted.descend(problem, np.zeros_like(ridge), tol, max_steps)

    has_stopped = (solution.status == Status.CONVERGED) | (solution.status == Status.STALLED)
    missed, falls_short = collinearity.missed_direction(
        problem, solution, tol, has_stopped, loss.gradient
    )
    diagonal = solution.preconditioner.diagonal
    is_hidden, is_coded = outliers.are_hiding_rows(problem, diagonal, separating(missed))
    code = final_status(
        solution.status,
        lacks_class=xp.zeros((), bool),
        has_outliers=is_hidden,
        rounding=xp.zeros(1),
        falls_short=falls_short | is_coded,
    )
    coef, moves = np.zeros((2, len(varies)))
    coef[varies] = solution.params / scale
    escape = solution.escape * np.sqrt(design.gram_diagonal(weight))
    moves[varies] = missed if code == Status.IMPRECISE else escape
    return ConditionalFit(
        model=Logistic(coef, np.zeros(())),
        objective=solution.value,
        status=code,
        num_steps=solution.num_steps,
        separating_features=separating(xp.asarray(moves)),
        empty_classes=xp.zeros(2, bool),
        l2=l2,
        l1=None,
        fit_intercept=False,
        firth=False,
        num_sets=xp.asarray(len(sets.sizes)),
        num_uninformative=xp.sum(~sets.is_informative),
        constant_features=~varies,
    )
