"""From a caller's terms to whitened columns and the pattern of their effects, with the checks."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from jlogit._core import checks
from jlogit._core.arrays import resolution
from jlogit.regression._covariance import LEAST_ROUNDING
from jlogit.regression._multilevel import elimination
from jlogit.regression._multilevel import terms as reading
from jlogit.regression._multilevel.laplace import Problem
from jlogit.regression._multilevel.terms import GroupTerm
from jlogit.regression._sample import Sample, names

MAX_COLUMNS = 32
# Below this, an eigenvalue of a Gram matrix with a unit diagonal is rounding.
_DEPENDENT = 1e-11


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """A term on the rows of positive weight.

    Attributes:
        z: Its columns, ``(columns, rows)``, made orthonormal under the weights.
        to_raw: Maps effects on `z` to those on the columns as given.
        reach: The largest size of each column as given.
    """

    name: str
    column_names: tuple[str, ...]
    levels: tuple[Any, ...]
    groups: np.ndarray
    z: np.ndarray
    to_raw: np.ndarray
    reach: np.ndarray


def read_term(term: GroupTerm, k: int, rows: int, sample: Sample) -> Term:
    own, place = getattr(term.groups, "name", None), f"terms[{k}]"
    default = own if isinstance(own, str) and own else f"group {k}"
    name = default if term.name is None else str(term.name)
    labels = reading.labels(term.groups, f"{place}.groups", (rows,))
    levels, groups = reading.numbered(labels[sample.kept], f"{place}.groups")
    if len(levels) < 2:
        raise ValueError(f"{name!r} has one level; a variance among groups needs at least two.")
    if len(levels) == len(groups) and np.isin(sample.y, (0, 1)).all():
        raise ValueError(
            f"each level of {name!r} has one row of one class, which says nothing about a variance "
            "among groups. Drop the term, or check its labels."
        )
    given = reading.columns(term, f"{place}.slopes", (rows,))
    is_kept = np.zeros(rows, bool)
    is_kept[sample.kept] = True
    checks.finite(f"{place}.slopes", given[:, term.intercept :], np.dtype(float), is_kept)
    numbered = [f"slope {j}" for j in range(given.shape[1] - term.intercept)]
    slopes = names(f"{place}.slope_names", reading.slope_names(term), numbered)
    column_names = ("intercept",) * term.intercept + slopes

    raw, share = np.asarray(given[sample.kept], float), np.sqrt(sample.weight / sample.weight.sum())
    reach = abs(raw).max(0)
    unit = raw / np.where(reach > 0, reach, 1)
    upper = np.asarray(np.linalg.qr(share[:, None] * unit, "r"))
    new = np.append(abs(upper.diagonal()), np.zeros(len(reach) - len(upper)))
    is_old = new <= max(4 * resolution(given), LEAST_ROUNDING) * np.linalg.norm(upper, axis=0)
    if is_old.any():
        raise ValueError(
            f"in the term of {name!r}, the column {column_names[is_old.argmax()]!r} is zero or a "
            "combination of those before it, such as a constant beside the intercept. Drop it."
        )
    inverse = np.linalg.inv(upper)
    return Term(
        name, column_names, levels, groups, inverse.T @ unit.T, inverse / reach[:, None], reach
    )


def arranged(terms: list[Term]) -> tuple[list[slice], np.ndarray, elimination.Pattern]:
    """Each term's place among all columns, an order of the rows, and the pattern in that order."""
    widths = [len(term.z) for term in terms]
    if sum(widths) > MAX_COLUMNS:
        raise ValueError(
            f"the terms have {sum(widths):,} intercepts and slopes, past the limit of "
            f"{MAX_COLUMNS}; give fewer slopes."
        )
    chain = elimination.longest_chain([term.groups for term in terms], widths)
    crossed = [k for k in range(len(terms)) if k not in chain]
    if (count := sum(len(terms[k].levels) * widths[k] for k in crossed)) > elimination.MAX_CROSSED:
        others = " and ".join(repr(terms[k].name) for k in crossed)
        raise ValueError(
            f"{count:,} effects, those of {others}, are crossed with {terms[chain[0]].name!r}, "
            f"past the limit of {elimination.MAX_CROSSED:,}. Merge rare levels or drop slopes. If "
            "the factors are meant to be nested, label the inner one with list(zip(outer, inner))."
        )
    order = chain + crossed
    ends = dict(zip(order, itertools.accumulate(widths[k] for k in order), strict=True))
    blocks = [slice(ends[k] - width, ends[k]) for k, width in enumerate(widths)]
    # Sorted by the largest factor, the rows read and write its effects in sequence.
    rows = np.argsort(terms[chain[0]].groups, kind="stable")
    groups = [terms[k].groups[rows] for k in order for _ in range(widths[k])]
    return blocks, rows, elimination.Pattern(groups, sum(widths[k] for k in chain))


def check_identified(problem: Problem, terms: list[Term]) -> None:
    """Raise if two sets of variances give the scores the same covariance.

    That covariance is linear in the variances, so its products with a few fixed vectors show this.
    """
    pattern, z, gram = problem.pattern, problem.z, 0
    if len(problem.basis) == 1:
        return
    draw = np.random.default_rng(0).standard_normal
    for _ in range(1 + max(len(term.z) for term in terms)):
        sums = pattern.transposed_times(z, draw(z.shape[1])).take(pattern.effects)
        products = np.array([np.einsum("jn,jn->n", matrix @ z, sums) for matrix in problem.basis])
        gram = gram + products @ products.T
    # Where the product is zero, it is only rounding that the scaling would blow up.
    scale = np.sqrt(np.maximum(np.diag(gram), _DEPENDENT * np.diag(gram).max()))
    values, vectors = np.linalg.eigh(gram / np.outer(scale, scale))
    if values[0] < _DEPENDENT:
        change = abs(np.tensordot(vectors[:, 0], problem.basis, 1))
        pairs = zip(terms, problem.blocks, strict=True)
        found = [f"{t.name!r} {t.column_names}" for t, own in pairs if change[own].max() > 1e-3]
        raise ValueError(
            f"the rows cannot tell apart the variances of {' and of '.join(found)}. That happens "
            "if two terms give the same groups the same column, or if a slope's column takes two "
            "values and is constant within groups. Drop a term or a slope."
        )


def share_of_one_class(term: Term, sample: Sample) -> float:
    """The share of the term's groups whose rows are all of one class."""
    positives, negatives = (np.bincount(term.groups, y) > 0 for y in (sample.y, 1 - sample.y))
    return float(1 - (positives & negatives).mean())


def has_constant(term: Term, sample: Sample) -> bool:
    return bool(np.square(term.z @ sample.weight / sample.weight.sum()).sum() > 1 - 1e-9)
