"""`fit_multilevel`: checks, a start from the pooled fit, and the way back to raw columns."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from jlogit import likelihoods, links
from jlogit._core import checks, dispatch, status
from jlogit._core.arrays import ArrayLike
from jlogit._core.backend import on_host, xp
from jlogit._core.status import Status
from jlogit._data import frames
from jlogit._matrix import MatrixLike
from jlogit.regression import _precision, _routes, _sample
from jlogit.regression._estimate import Task
from jlogit.regression._fit import attempt, make_task, raise_cause
from jlogit.regression._fitted import Fitted, binomial_counts, log_choices
from jlogit.regression._model import Logistic
from jlogit.regression._multilevel import design, variances
from jlogit.regression._multilevel.design import Term
from jlogit.regression._multilevel.elimination import Pattern
from jlogit.regression._multilevel.laplace import Problem
from jlogit.regression._multilevel.minimise import Solution, minimise
from jlogit.regression._multilevel.model import GroupEffects, Multilevel
from jlogit.regression._multilevel.result import MultilevelFit
from jlogit.regression._multilevel.terms import GroupTerm, listed
from jlogit.regression._table import NOT_IDENTIFIED, SEPARATED

_MAX_STEPS = 500
_MAX_FEATURES, _MAX_ENTRIES = 1_000, 1 << 28
# Past this standard deviation of the scores, a small group's posterior is far from normal.
_WIDE_SPREAD = 5.0
_POOR_APPROXIMATION = (
    "the groups differ so much, and so many hold only one class, that Laplace's approximation may "
    "be far off. Check with bayes.hierarchical."
)
# The most that float32 may change a score.
_HARMLESS_SHIFT = 1e-4


def fit_multilevel(
    x: MatrixLike,
    y: ArrayLike,
    terms: GroupTerm | Sequence[GroupTerm],
    *,
    link: links.Link = links.logit,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    max_steps: int | None = None,
) -> MultilevelFit:
    """Fit a binary model with normal group effects by Laplace's approximation, as `glmer` does.

    Runs on the host in float64, and compiles nothing. Columns need no scaling. Terms may be nested
    or crossed, which their labels decide. Time is linear in the rows and in nested groups, and
    cubic in the effects that are crossed with those, of which there may be 4,000.

    Args:
        x: Shape ``(rows, features)``, with at most 1,000 features.
        y: Bool, 0/1, -1/+1, or successes divided by trials.
        terms: The effects that vary by group, with at most 32 intercepts and slopes in all.
        sample_weight: Each row's trials, or its frequency within its groups. 0 ignores the row.
        offset: Added to the scores.
        max_steps: The limit on quasi-Newton steps; 500 by default.

    Raises:
        ValueError: For a bad shape or value, a trace, or variances that no data could tell apart.

    Warns:
        ConvergenceWarning: With the cause, if the fit did not converge or the approximation is in
            doubt. A variance of zero is a valid estimate: see ``is_singular``.

    Examples:
        >>> share, trials = np.array([2, 5, 9, 14, 17]) / 20, np.full(5, 20)
        >>> fit = fit_multilevel(np.zeros((5, 0)), share, GroupTerm(range(5)), sample_weight=trials)
        >>> fit.model.terms[0].std.round(2)
        array([1.28])
    """
    likelihood, given = likelihoods.resolve(None, link), listed(terms)
    by_term = [(term.groups, term.slopes) for term in given]
    checks.untraced("fit_multilevel", x, y, sample_weight, offset, by_term)
    limit = _MAX_STEPS if max_steps is None else checks.count("max_steps", max_steps)
    task = make_task(likelihood, x, y, sample_weight, offset, fit_intercept)
    rows, features = task.rows.x.shape
    if features > _MAX_FEATURES or rows * features > _MAX_ENTRIES:
        raise ValueError(
            f"x has shape {(rows, features)}, past the limit of {_MAX_FEATURES:,} features or "
            f"{_MAX_ENTRIES:,} entries; give a factor of many levels as a term, not as columns."
        )
    with on_host():
        sample = _sample.read(likelihood, task.rows.x, y, sample_weight, offset, None)
        own = [design.read_term(term, k, rows, sample) for k, term in enumerate(given)]
        arrangement = design.arranged(own)
    pooled = attempt(task, np.zeros(()), None, None, "auto", None, None, "numpy")
    if int(pooled.status) == Status.INVALID_INPUT:
        raise_cause(task, None, None, None)
    with on_host():
        kind = None if (sample.weight == 1).all() else "frequency"
        start = Fitted("fit_multilevel", pooled, x, y, sample_weight, offset, None, weights=kind)
        problem = _posed(start, own, *arrangement)
        design.check_identified(problem, own)
        result = _result(start, own, minimise(problem, limit))
    result = frames.attached(_released(result, task, own), frames.names(x))
    status.warn_unless_converged(result)
    if _POOR_APPROXIMATION in result.notes:
        status.warn(_POOR_APPROXIMATION)
    return result


def _posed(
    start: Fitted, terms: list[Term], blocks: list[slice], rows: np.ndarray, pattern: Pattern
) -> Problem:
    """The problem in the changes from the pooled fit, along the directions that it identifies."""
    sample, information = start.sample, start.information
    x = np.ascontiguousarray((information.design.z[rows] @ information.root).T)
    z = np.empty((len(pattern.effects), len(rows)))
    for term, block in zip(terms, blocks, strict=True):
        z[block] = term.z[:, rows]
    per_row = sample.y[rows], sample.weight[rows], start.scores[rows, 0]
    assert isinstance(start.likelihood, likelihoods.Bernoulli)
    return Problem(start.likelihood, x, z, *per_row, pattern, blocks)


def _result(start: Fitted, terms: list[Term], solution: Solution) -> MultilevelFit:
    """The fit, in float64 and for the columns as given."""
    sample, pooled, point = start.sample, start.fit, solution.point
    problem, shown = point.problem, slice(not pooled.fit_intercept, None)
    count = len(problem.x)
    separating, is_poor = _diagnosed(terms, sample, solution)
    spread = solution.spread * (1 if start.is_at_optimum and not separating else np.nan)
    to_raw = start.information.design.to_raw() @ start.information.root
    values, half = start.display.params[0] + to_raw @ point.params[:count], to_raw @ spread[:count]
    marks = _marks(start)
    is_valid = (marks == "") & (solution.status == Status.CONVERGED)
    covariance = np.where(np.outer(is_valid, is_valid), half @ half.T, np.nan)

    effects, changes = _group_effects(terms, solution), []
    for term, block in zip(terms, problem.blocks, strict=True):
        moves = np.tensordot(spread[count:].T, problem.basis[:, block, block], 1)
        one_side = term.to_raw @ moves @ point.root[block, block] @ term.to_raw.T
        changes.append(one_side + one_side.swapaxes(1, 2))
    table = variances.tabulated(effects, changes)

    are_trials = not np.isin(sample.y, (0, 1)).all()
    code = Status.SEPARATED if separating else int(pooled.status) or solution.status
    fixed = Logistic(values[1:], np.asarray(values[0]), likelihood=start.likelihood)
    return MultilevelFit(
        Multilevel(fixed, tuple(effects)),
        pooled,
        table,
        values[shown],
        covariance[shown, shown],
        log_likelihood=(log_choices(binomial_counts(sample)) if are_trials else 0) - point.value,
        num_parameters=round(start.structure.degrees_of_freedom) + len(problem.basis),
        num_observations=float(len(sample.y) if are_trials else sample.weight.sum()),
        status=xp.asarray(int(code), np.int32),
        num_steps=xp.asarray(solution.num_steps, np.int32),
        marks=tuple(marks[shown].tolist()),
        separating_terms=separating,
        notes=_notes(table, code == Status.CONVERGED, is_poor, sample.weight),
        class_names=sample.class_names,
        weight_kind="trials" if are_trials else start.weights,
    )


def _diagnosed(
    terms: list[Term], sample: _sample.Sample, solution: Solution
) -> tuple[tuple[str, ...], bool]:
    """The terms that separate the classes, and whether the approximation is in doubt.

    Under separation the likelihood rises with the variance for ever, while its approximation turns
    down somewhere, and so has a maximum that means nothing.
    """
    point, separating, is_poor = solution.point, [], False
    is_perfect = (point.problem.y == (point.scores > 0)).all()
    for term, block in zip(terms, point.problem.blocks, strict=True):
        is_wide = solution.sizes[block].max() > _WIDE_SPREAD
        share = design.share_of_one_class(term, sample)
        if (is_wide and is_perfect) or (share == 1 and design.has_constant(term, sample)):
            separating.append(term.name)
        is_poor |= bool(is_wide and share > 0.5)
    return tuple(dict.fromkeys(separating)), is_poor


def _marks(start: Fitted) -> np.ndarray:
    """What the pooled fit shows about the intercept and each coefficient holds here too."""
    is_identified, is_finite = (
        information.identifies(information.design.to_raw())
        for information in (start.structure, start.information)
    )
    is_finite[1:] &= ~np.asarray(start.fit.separating_features)
    return np.select([~is_identified, ~is_finite & start.diverges], [NOT_IDENTIFIED, SEPARATED], "")


def _group_effects(terms: list[Term], solution: Solution) -> list[GroupEffects]:
    point, found = solution.point, []
    problem, covariances = point.problem, {}
    pattern = problem.pattern
    blocks = [range(block.start, block.stop) for block in problem.blocks]
    owners = {j: block for block in blocks for j in block}
    for i, j, by_row in point.factor.row_covariances():
        if owners[i] is owners[j]:
            covariances[i, j] = covariances[j, i] = np.empty(np.diff(pattern.starts)[i])
            covariances[i, j][pattern.effects[i] - pattern.starts[i]] = by_row
    for term, own in zip(terms, blocks, strict=True):
        axes = solution.axes[np.ix_(own, own)]
        root = term.to_raw @ axes * solution.sizes[own]
        loadings = root @ axes.T
        mode = point.mode[pattern.starts[own.start] : pattern.starts[own.stop]]
        estimate = (loadings @ mode.reshape(len(own), -1)).T
        within = np.array([[covariances[i, j] for j in own] for i in own])
        std_err = np.sqrt(np.einsum("ai,ijg,aj->ga", loadings, within, loadings))
        names = term.levels, term.name, term.column_names
        found.append(GroupEffects(xp.asarray(estimate), std_err, xp.asarray(root), *names))
    return found


def _notes(
    table: variances.Variances, has_converged: bool, is_poor: bool, weight: np.ndarray
) -> tuple[str, ...]:
    singular = dict.fromkeys(map(repr, itertools.compress(table.groups, table.marks)))
    notes = {
        f"the fit is singular: the likelihood is highest where some variance among the groups of "
        f"{' and '.join(singular)} is exactly zero, or a correlation is 1 or -1. A simpler term "
        "fits as well.": singular and has_converged,
        _POOR_APPROXIMATION: is_poor and has_converged,
        "weights count as repeated rows or trials, so their scale matters; these are not whole "
        "numbers. Errors are not valid for sampling weights.": (weight != weight.round()).any(),
    }
    return tuple(note for note, applies in notes.items() if applies)


def _released(fit: MultilevelFit, task: Task, terms: list[Term]) -> MultilevelFit:
    """The fit with its model in JAX's arrays, unless float32 cannot hold that."""
    model, rows, dtype = fit.model, task.rows, task.origin.dtype
    largest = sum(
        max((abs(effects.estimate) @ term.reach).max(), term.reach @ abs(effects.root).sum(1))
        for term, effects in zip(terms, model.terms, strict=True)
    )
    is_rounded = np.finfo(dtype).eps * largest > _HARMLESS_SHIFT
    if _routes.is_wide(task):
        is_rounded |= _precision.needs_float64(model.fixed, rows.x, rows.weight, rows.offset)
    if is_rounded and dtype != np.float64:
        model = Multilevel(dataclasses.replace(model.fixed, needs_float64=True), model.terms)
    else:
        model = dispatch.to_jax(model, dtype)
    code, steps = jax.device_put((fit.status, fit.num_steps))
    pooled = _routes.released(fit.pooled, task)
    return dataclasses.replace(fit, model=model, pooled=pooled, status=code, num_steps=steps)
