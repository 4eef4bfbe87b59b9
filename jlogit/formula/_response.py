"""The left-hand side of a formula: its labels, and the likelihood that they call for."""

import ast
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jlogit import likelihoods, links
from jlogit.formula import _coding, _frames
from jlogit.formula._expressions import Evaluator, label, tree
from jlogit.formula._functions import Categories
from jlogit.likelihoods import Likelihood

# A column of more whole numbers than this is hardly meant as classes.
_MAX_NUMBERED_CLASSES = 30
# A proportion in float32, times its trials, is a count to within this share.
_WHOLE = 2e-7
_BINARY = ("failure", "success")


class Response(NamedTuple):
    """Labels as `jlogit.fit` takes them.

    `are_trials` says that `weight` counts trials, and `are_counts` that the formula gave the
    successes and the failures.
    """

    y: np.ndarray
    weight: np.ndarray | None
    likelihood: Likelihood
    classes: tuple[Any, ...]
    title: str
    are_trials: bool = False
    are_counts: bool = False


def counts(evaluate: Evaluator, sources: tuple[str, ...]) -> np.ndarray:
    """The successes and the failures, ``(2, rows)``."""
    found = [_coding.marked(evaluate, source) for source in sources]
    for source, values in zip(sources, found, strict=True):
        is_numeric = type(values) is np.ndarray and values.ndim == 1
        if not is_numeric or not (_is_whole(values) & (values >= 0)).all():
            raise ValueError(
                f"{label(source)} must hold whole numbers, not negative; the response is "
                "cbind(successes, failures)."
            )
    return np.array(found, float)


@np.errstate(invalid="ignore")
def _is_whole(values: np.ndarray) -> np.ndarray:
    values = values.astype(float)
    return abs(values - values.round()) <= _WHOLE * np.maximum(values, 1)


def read(
    evaluate: Evaluator,
    sources: tuple[str, ...],
    weight: np.ndarray | None,
    likelihood: Likelihood | None,
    link: links.Link,
    ordered: bool | None,
    event: Any,
) -> Response:
    name, binary = label(sources[0]), likelihoods.resolve(likelihood, link)
    if len(sources) == 2:
        _refuse_class_options(name, binary, ordered, event)
        successes, failures = counts(evaluate, sources)
        trials = successes + failures
        title = f"{name} (successes) against {label(sources[1])} (failures)"
        total = trials if weight is None else trials * weight
        return Response(
            successes / trials, total, binary, _BINARY, title, weight is None, are_counts=True
        )
    value = _coding.marked(evaluate, sources[0])
    if not isinstance(value, Categories):
        if type(value) is not np.ndarray or value.ndim != 1 or not np.isfinite(value).all():
            raise ValueError(f"the response {name} must have one finite value for each row.")
        if binary.num_outcomes is None:
            return Response(value.astype(float), weight, binary, (), name)
        # Proportions may all happen to be 0 or 1, and their weights still count trials.
        is_quotient = _is_quotient(tree(sources[0], evaluate.columns))
        are_shares = is_quotient and weight is not None and np.isin(value, (0, 1)).all()
        if are_shares or (value.dtype.kind == "f" and (value != value.round()).any()):
            _refuse_class_options(name, binary, ordered, event)
            return _proportions(name, value, weight, binary)
        value = _as_classes(name, value, likelihood is not None or ordered is not None)
    return _classes(name, value, weight, likelihood, link, ordered, event)


def _is_quotient(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Name("I"), [inside]) | ast.BinOp(ast.Constant(1), ast.Sub(), inside):
            return _is_quotient(inside)
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)


def _refuse_class_options(name: str, likelihood: Likelihood, ordered: Any, event: Any) -> None:
    if ordered or event is not None or not isinstance(likelihood, likelihoods.Bernoulli):
        raise ValueError(
            f"the response {name} counts successes, and has no classes; leave out event, ordered "
            "and likelihood."
        )


def _proportions(name: str, y: np.ndarray, weight: Any, likelihood: Likelihood) -> Response:
    if y.min() < 0 or y.max() > 1:
        raise ValueError(
            f"the response {name} holds fractions and runs from {y.min():g} to {y.max():g}; give "
            "classes, proportions from 0 to 1, or cbind(successes, failures)."
        )
    are_trials = weight is not None and bool(_is_whole(np.stack([weight, weight * y])).all())
    title = f"the proportion {name}" + ", with its trials as weights" * are_trials
    return Response(y, weight, likelihood, _BINARY, title, are_trials)


def _as_classes(name: str, y: np.ndarray, is_meant: bool) -> Categories:
    if not is_meant and (count := len(np.unique(y))) > _MAX_NUMBERED_CLASSES:
        raise ValueError(
            f"the response {name} has {count:,} different numbers. If they are classes, pass "
            "ordered=True or False; if they count successes, write cbind(successes, failures)."
        )
    return Categories(pd.Series(y.astype(np.int64) if y.dtype.kind == "f" else y))


def _classes(
    name: str,
    value: Categories,
    weight: np.ndarray | None,
    likelihood: Likelihood | None,
    link: links.Link,
    ordered: bool | None,
    event: Any,
) -> Response:
    classes, dtype = list(_coding.levels_of(name, value)), value.values.dtype
    if len(classes) == 1:
        raise ValueError(
            f"the response {name} is {classes[0]!r} in all {len(value.values):,} rows that are "
            "fitted; a fit needs at least two classes."
        )
    if event is not None:
        if len(classes) > 2 or event not in classes:
            raise ValueError(
                f"event is {event!r}, and the response {name} has the classes "
                f"{_frames.listed(classes)}. It picks one of two; among more, choose the reference "
                "with relevel(y, 'class')."
            )
        classes.sort(key=lambda level: level == event)
    if likelihood is None:
        if ordered is None:
            ordered = value.is_ordered or bool(getattr(dtype, "ordered", False))
        if len(classes) == 2:
            likelihood = likelihoods.Bernoulli(link)
        elif ordered:
            likelihood = likelihoods.Ordinal(len(classes), link)
        else:
            likelihood = likelihoods.resolve(None, link, len(classes))
    if likelihood.num_outcomes != len(classes):
        raise ValueError(
            f"the response {name} has the {len(classes)} classes {_frames.listed(classes)} in the "
            f"rows that are fitted, which does not suit {likelihood}."
        )
    if likelihood.has_thresholds and dtype == np.dtype(object) and value.levels is None:
        raise ValueError(
            f"the response {name} is text, whose only order is the alphabet's. Make it an ordered "
            "Categorical or an Enum, or write ordered(y, ['low', 'middle', 'high'])."
        )
    title = name
    if isinstance(likelihood, likelihoods.Bernoulli):
        title = f"{name} = {classes[1]} against {classes[0]}"
    y = _frames.coded(name, value.values, classes)
    return Response(y, weight, likelihood, tuple(classes), title)
