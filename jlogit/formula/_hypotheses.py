"""From the names and equations that an analyst types to places among the coefficients."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints

from jlogit.formula import _frames
from jlogit.formula._syntax import Term, split, term_name
from jlogit.regression import Summary


def _squeezed(text: str) -> str:
    """Without what two spellings of one name may differ in."""
    return re.sub(r"[\s`]", "", text).replace("^", "**").replace('"', "'").replace("as.fac", "fac")


def _matches(text: str, terms: Sequence[Term]) -> list[Term]:
    factors = sorted(map(_squeezed, split(text, ":")))
    exact = [term for term in terms if term_name(term) == text]
    return exact or [term for term in terms if sorted(map(_squeezed, term)) == factors]


def find_term(text: str, terms: Sequence[Term]) -> Term:
    if len(found := _matches(text, terms)) != 1:
        known = _frames.listed(list(map(term_name, terms)))
        raise ValueError(f"{text!r} is not a term of the model, whose terms are {known}.")
    return found[0]


def positions(summary: Summary, places: Mapping[Term, Sequence[int]], text: str) -> list[int]:
    """Those of a term's coefficients, or of a named one, in all classes. Empty if it is neither."""
    names, features = summary.parameter_names, len(summary.feature_names)
    blocks = len(summary.class_names) - 1 if summary.estimate.likelihood.coef_shape else 1
    grid = np.arange(len(names)).reshape(blocks, -1)[:, len(names) // blocks - features :]
    if len(terms := _matches(text, list(places))) == 1:
        return grid[:, list(places[terms[0]])].ravel().tolist()
    for spelling in str, _squeezed:
        if found := [j for j, name in enumerate(names) if spelling(name) == spelling(text)]:
            return found
        own = [spelling(name) == spelling(text) for name in summary.feature_names]
        if any(own):
            return grid[:, own].ravel().tolist()
    return []


def restrictions(
    summary: Summary, places: Mapping[Term, Sequence[int]], hypothesis: str | Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and the values of names that are zero, and of equations."""
    names, rows, values = summary.parameter_names, [], []
    for text in [hypothesis] if isinstance(hypothesis, str) else hypothesis:
        is_name = bool(positions(summary, places, text))
        for piece in [text] if is_name else _pieces(text, names):
            found = positions(summary, places, piece)
            matrix, value = (np.eye(len(names))[found], 0) if found else _equation(piece, names)
            rows.append(matrix)
            values.append(np.broadcast_to(value, len(matrix)))
    return np.vstack(rows), np.concatenate(values)


def _pieces(text: str, names: Sequence[str]) -> list[str]:
    """The parts between commas, unless a level such as ``(0, 5]`` could hide one."""
    is_ambiguous = any("," in name and _squeezed(name) in _squeezed(text) for name in names)
    return [text] if is_ambiguous else split(text, ",")


def _equation(text: str, names: Sequence[str]) -> tuple[np.ndarray, Any]:
    squeezed = list(map(_squeezed, names))
    known = [name for name in squeezed if squeezed.count(name) == 1]
    pattern = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    plain = re.sub(
        rf"(?<![\w.])(?:{pattern})(?![\w.])",
        lambda found: f" _{squeezed.index(found[0])}_ ",
        _squeezed(text).replace("==", "=") if "==" not in pattern else _squeezed(text),
    )
    # formulaic reads no exponent in a number, and would take a = b = c for a - b - c = 0.
    plain = re.sub(r"[\d.]+e[-+]?\d+", lambda n: np.format_float_positional(float(n[0])), plain)
    chains = (
        itertools.pairwise(p.split("=")) if "=" in p else [(p, "0")] for p in plain.split(",")
    )
    plain = ",".join(map("=".join, itertools.chain(*chains)))
    try:
        found = LinearConstraints.from_spec(plain, [f"_{j}_" for j in range(len(names))])
    except (FormulaicError, KeyError, RuntimeError, SyntaxError, TypeError, ZeroDivisionError):
        raise ValueError(
            f"{text!r} is not a term, a coefficient or a linear equation in the coefficients, "
            f"which are {_frames.listed(names)}."
        ) from None
    return found.constraint_matrix, found.constraint_values
