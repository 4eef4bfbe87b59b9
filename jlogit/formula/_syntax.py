"""From a formula's text to its parts.

formulaic expands the terms. This module takes out what it has no syntax for: group terms such as
``(1 + x | ward)``, and the calls of `offset`, `strata` and `cluster`. Every part comes back as the
source of an expression, with a column's name in backticks, so that it is never parsed twice.
"""

import ast
import dataclasses
import re
from collections.abc import Iterator, Sequence
from keyword import iskeyword

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor

from jlogit.formula._expressions import QUOTED, label, names_in, unknown

# The sources of a term's factors. The intercept's one factor is "1".
Term = tuple[str, ...]
INTERCEPT: Term = ("1",)
# The terms whose coefficients vary, the factors that form the groups, and whether the coefficients
# are correlated.
GroupTerm = tuple[tuple[Term, ...], Term, bool]

_ROLES = ("offset", "strata", "cluster")


@dataclasses.dataclass(frozen=True)
class Parts:
    """A formula. Its `response` is one expression, or the successes and the failures."""

    response: tuple[str, ...]
    terms: tuple[Term, ...]
    group_terms: tuple[GroupTerm, ...]
    offset: tuple[str, ...]
    strata: tuple[str, ...]
    cluster: tuple[str, ...]


def term_name(term: Term) -> str:
    return "Intercept" if term == INTERCEPT else ":".join(map(label, term))


def parse(formula: str, columns: Sequence[str], reserved: Sequence[str] = ()) -> Parts:
    """The parts. A dot stands for the `columns` that have no other role and are not `reserved`."""
    if not isinstance(formula, str):
        raise ValueError(
            f"formula is a {type(formula).__name__}; give text such as 'y ~ x', then the frame."
        )
    sides = split(_with_powers(formula), "~")
    if len(sides) != 2 or not all(sides):
        raise ValueError(f"the formula {formula!r} must have the form 'response ~ terms'.")
    response, fixed, group_terms = _response(sides[0]), [], []
    roles: dict[str, list[str]] = {role: [] for role in _ROLES}
    for sign, piece in _summands(sides[1]):
        name, inside = _call(piece)
        if sign == "+" and name in roles:
            roles[name] += split(inside, ",")
        elif sign == "+" and name == "" and len(split(inside, "|")) > 1:
            group_terms += _group_terms(inside)
        else:
            fixed.append(f"{sign} {piece}")
    others = [*response, *(s for part in roles.values() for s in part)]
    others += [source for _, by, _ in group_terms for source in by]
    taken = {*reserved, *(name for source in others for name in names_in(source, columns))}
    free = [name for name in columns if name not in taken]
    terms = expand(" ".join(fixed), free)
    _check_removals(fixed, free, columns)
    return Parts(response, terms, tuple(group_terms), *(tuple(roles[role]) for role in _ROLES))


def _check_removals(pieces: Sequence[str], free: Sequence[str], columns: Sequence[str]) -> None:
    """formulaic ignores the removal of what is not there, be it a misspelling or a subtraction."""
    added, removed = (
        [piece[2:] for piece in pieces if piece[0] == sign and piece[2:] not in ("", "0", "1")]
        for sign in "+-"
    )
    known = {"1", *columns}
    if removed and added:
        known |= {label(source) for term in expand(" + ".join(added), free) for source in term}
    for name in (label(s) for piece in removed for term in expand(piece, free) for s in term):
        if name not in known:
            raise ValueError(
                f"a minus takes a term out of the formula, but {name} is not among its terms and "
                f"{unknown(name, columns)}. To subtract, write I(a - b)."
            )


def _refuse_arithmetic(text: str, bare: str, columns: Sequence[str]) -> None:
    """Raise for what is meant as a calculation. In `bare`, calls and quotes are blanked out."""
    depths = [depth for _, depth, _ in _scan(text)]
    for power in re.finditer(r"([^\W\d][\w.]*|\))\s*\*\*\s*(\d+)", bare):
        start, stop = power.span(1)
        if power[1] == ")":
            opened = (i for i in range(start) if bare[i] == "(" and depths[i] == depths[start])
            start = max(opened, default=0)
        base = text[start:stop]
        if len({source for term in expand(base, columns) for source in term} - {"1"}) < 2:
            raise ValueError(
                f"in a formula a power crosses terms, so that of {base} would not be its power as "
                f"a number; write I({base}^{power[2]})."
            )
    rest = re.sub(r"\*\*\s*\d+", "", bare)
    if odd := re.search(r"[<>=!&]+|(?<![\w.])(?![01](?![\w.]))\.?\d[\d.]*(?![\w.])", rest):
        raise ValueError(
            f"{odd[0]!r} has no meaning among the terms {text.strip('+ ')!r}; put arithmetic and "
            "comparisons inside I(), as in I(income / 1000), I((age - 50)^2) or I(dose > 3)."
        )


def expand(text: str, columns: Sequence[str] = ()) -> tuple[Term, ...]:
    """The terms of a right-hand side, with the intercept unless it is taken out."""
    text, quoted = _with_powers(text), []
    shown = text.strip("+ ")
    bare = "".join("_" if in_call else char for char, _, in_call in _scan(text))
    if "|" in bare:
        raise ValueError(
            f"{shown!r} has a misplaced '|'; add a group term in brackets, as in "
            "'y ~ x + (1 + x | ward)'."
        )
    _refuse_arithmetic(text, bare, columns)

    # Within a call, formulaic trips over quoted brackets and keywords, so it sees no quotes.
    def hidden(found: re.Match[str]) -> str:
        if found[0][0] == "`" and found[0][1:-1].isidentifier() and not iskeyword(found[0][1:-1]):
            return found[0][1:-1]
        quoted.append(found[0] if found[0][0] == "`" else repr(ast.literal_eval(found[0])))
        return f"_quoted_{quoted.index(quoted[-1])}_"

    def source_of(factor: Factor) -> str:
        source = re.sub(r"_quoted_(\d+)_", lambda found: quoted[int(found[1])], factor.expr)
        is_name = factor.eval_method is Factor.EvalMethod.LOOKUP
        return f"`{label(source)}`" if is_name else source

    try:
        # R's spelling of this function is not Python's syntax.
        plain = QUOTED.sub(hidden, text).replace("as.factor(", "factor(")
        names = [QUOTED.sub(hidden, f"`{name}`") for name in columns]
        found = Formula.from_spec(
            f"1 {plain}" if plain[:1] in "+-" else plain,
            context={"__formulaic_variables_available__": names},
        )
    except (FormulaicError, SyntaxError) as error:
        cause = str(error).split("\n")[0].rstrip(".").removesuffix(" (<unknown>, line 1)")
        raise ValueError(
            f"cannot read the terms {shown!r}: {cause}. A call is Python, so write include_lowest "
            "for R's include.lowest, and x.astype(float) for as.numeric(x). A name with spaces or "
            "signs, or one that Python reserves, goes in backticks."
        ) from None
    terms = tuple(tuple(map(source_of, term.factors)) for term in found)  # pyright: ignore
    for source in (source for term in terms for source in term):
        if _call(source)[0] in _ROLES:
            raise ValueError(f"{source} must be added to the formula as a term of its own.")
    return terms


def split(text: str, separator: str) -> list[str]:
    """The pieces between the separators that lie outside all brackets and quotes."""
    return [text[start + 1 : stop].strip() for start, stop in _spans(text, separator)]


def _spans(text: str, separators: str) -> Iterator[tuple[int, int]]:
    cuts = [i for i, (char, depth, _) in enumerate(_scan(text)) if char in separators and not depth]
    return zip([-1, *cuts], [*cuts, len(text)], strict=True)


def _scan(text: str) -> Iterator[tuple[str, int, bool]]:
    """Each character, or "_" if quoted; its depth in brackets; and whether it is Python's."""
    plain, are_calls = QUOTED.sub(lambda found: "_" * len(found[0]), text), []
    for i, char in enumerate(plain):
        if char in "([{":
            are_calls.append(char == "{" or bool(re.match(r"[\w)\]]", plain[i - 1 : i])))
        yield char, len(are_calls), any(are_calls)
        if char in ")]}" and are_calls:
            are_calls.pop()


def _with_powers(text: str) -> str:
    """With ``**`` for R's ``^``, which Python would read as exclusive or."""
    marks = (char for char, _, _ in _scan(text))
    return "".join("**" if mark == "^" else char for char, mark in zip(text, marks, strict=True))


def _summands(text: str) -> Iterator[tuple[str, str]]:
    for start, stop in _spans(text, "+-"):
        piece, sign = text[start + 1 : stop].strip(), "+" if start < 0 else text[start]
        if piece or sign == "-" or stop == len(text):
            yield sign, piece


def _call(piece: str) -> tuple[str | None, str]:
    """The name before a pair of brackets that ends the piece, and what they enclose."""
    found = re.fullmatch(r"(\w*)\s*\((.*)\)", piece, re.DOTALL)
    depths = [depth for _, depth, _ in _scan(piece)]
    is_call = found and all(depths[found.start(2) :])
    return (found[1], found[2]) if found and is_call else (None, piece)


def _response(text: str) -> tuple[str, ...]:
    name, inside = _call(text)
    counts = split(inside, ",") if name == "cbind" else split(text, "+")
    if len(counts) > 2 or (name == "cbind" and len(counts) != 2):
        raise ValueError(f"the response {text!r} must be one column, or successes and failures.")
    return tuple(counts)


def _group_terms(text: str) -> list[GroupTerm]:
    """Those of ``terms | factors``. A double bar makes the coefficients independent."""
    left, *bars, right = split(text, "|")
    terms, nested = expand(left), [term for term in expand(right) if term != INTERCEPT]
    if bars not in ([], [""]) or not (left and terms and nested):
        raise ValueError(f"cannot read the group term '({text})'; write it as '(1 + x | ward)'.")
    return [(terms, by, not bars) for by in nested]
