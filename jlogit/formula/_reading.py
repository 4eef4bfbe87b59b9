"""From a formula and a frame to the rows that are fitted, and from new frames to rows like them."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jlogit._core.records import record, static
from jlogit.formula import _coding, _frames, _response, _syntax
from jlogit.formula._coding import Coding, Design
from jlogit.formula._expressions import Scope, is_plain, label, names_in
from jlogit.formula._frames import Source
from jlogit.formula._functions import BUILT_IN, MODULES, is_known
from jlogit.formula._syntax import INTERCEPT

# Python's own names that a formula may use as values, as in ``x.astype(float)``.
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str)}
_FILLS = re.compile(r"\.(fillna|isna|isnull|notna|notnull|isnan|nan_to_num)\(")


@record
class Rows:
    """The rows that were fitted.

    Attributes:
        is_used: For each row of the frame, whether it is one of them.
        columns: Those that the right-hand side reads.
        groups: The clusters, numbered.
    """

    is_used: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    groups: np.ndarray | None
    columns: dict[str, _frames.Packed] = static()

    def frame(self) -> pd.DataFrame:
        columns = {name: _frames.unpacked(column) for name, column in self.columns.items()}
        return pd.DataFrame(columns, index=range(len(self.y)))


class Reading(NamedTuple):
    """`missing` counts each column's missing values, in the `num_missing` rows that have any."""

    source: Source
    scope: Scope
    coding: Coding
    rows: Rows
    response: _response.Response
    design: Design
    missing: dict[str, int]
    num_missing: int


def column_for(option: str) -> str:
    """The name under which an option's values travel with the columns."""
    return f"({option})"


def read(
    formula: str,
    frame: Any,
    variables: Mapping[str, Any],
    options: Mapping[str, Any],
    **response_options: Any,
) -> Reading:
    """Read a frame for a fit.

    Args:
        variables: The caller's, for the names that are not columns.
        options: The weights, offset, strata and groups: each None, a column's name or an array.
    """
    source = Source(frame)
    options = {option: given for option, given in options.items() if given is not None}
    named = [given for given in options.values() if isinstance(given, str)]
    parts = _with_options(_syntax.parse(formula, source.names, named), options)
    raw = {column_for(option): source.aligned(option, given) for option, given in options.items()}
    blocks = [parts.terms, (parts.response, parts.offset, parts.strata, parts.cluster)]
    blocks += [(*terms, by) for terms, by, _ in parts.group_terms]
    sources = _coding.sources_of(tuple(term for block in blocks for term in block))
    constants, scope = _gather(sources, source, variables, raw)

    gaps = {name: _frames.is_missing(column) for name, column in raw.items()}
    _refuse_fills(sources, gaps)
    is_used = ~np.any([np.zeros(source.size, bool), *gaps.values()], 0)
    shown = {column_for(k): v if isinstance(v, str) else k for k, v in options.items()}
    missing = {shown.get(name, name): int(gap.sum()) for name, gap in gaps.items() if gap.any()}
    num_missing = int((~is_used).sum())

    parsed = parts.terms, parts.group_terms, parts.offset, parts.strata
    coding = Coding(*parsed, {}, constants, {}, tuple(scope), {})
    # The response learns nothing that new rows need.
    apart = dataclasses.replace(coding, constants=dict(constants), states={})

    def kept() -> pd.DataFrame:
        if not is_used.any():
            cause = f"missing values: {counted(missing)}" if missing else "no row of any weight"
            raise ValueError(f"none of the frame's {source.size:,} rows can be fitted ({cause}).")
        return _plain_frame(raw, is_used)

    weight = None
    if "weights" in options and is_used.any():
        is_used[is_used] = _weights(raw[column_for("weights")].loc[is_used]) > 0
    columns = kept()
    if len(parts.response) == 2:
        is_used[is_used] = _response.counts(apart.evaluator(columns, scope), parts.response).any(0)
        columns = kept()
    if "weights" in options:
        weight = _weights(raw[column_for("weights")].loc[is_used])
    evaluate = apart.evaluator(columns, scope, learns=True)
    response = _response.read(evaluate, parts.response, weight, **response_options)
    clusters = _coding.combined(_coding.labelled(evaluate, parts.cluster), parts.cluster)

    # Thresholds and strata stand for the intercept, so a factor must leave room for them.
    if (response.likelihood.has_thresholds or parts.strata) and INTERCEPT not in parts.terms:
        coding = dataclasses.replace(coding, terms=(INTERCEPT, *parts.terms))
    read = {name for text in coding.factors + coding.labels for name in names_in(text, columns)}
    packed = {str(name): _frames.packed(column) for name, column in columns.items() if name in read}
    for name, (kind, numbers, levels) in packed.items():
        coding.columns[name] = kind, numbers[:0].copy(), () if kind == "text" else levels
    coding, values = _coding.learned(coding, columns.loc[:, list(packed)], scope)
    rows = Rows(is_used, response.y, response.weight, clusters, packed)
    design = _coding.design(coding, values, len(columns))
    return Reading(source, scope, coding, rows, response, design, missing, num_missing)


def _refuse_fills(sources: list[str], gaps: Mapping[str, np.ndarray]) -> None:
    """Raise for a term that means to deal with missing values, which it would never see."""
    for text in filter(_FILLS.search, sources):
        for name in names_in(text, gaps):
            if name in gaps and gaps[name].any():
                raise ValueError(
                    f"rows that lack {name} are dropped before {label(text)} is computed; make "
                    "that a column of the frame."
                )


def counted(missing: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} in {name}" for name, count in missing.items())


def _with_options(parts: _syntax.Parts, options: Mapping[str, Any]) -> _syntax.Parts:
    for option, role in ("offset", "offset"), ("strata", "strata"), ("groups", "cluster"):
        if option in options:
            if role != "offset" and getattr(parts, role):
                raise ValueError(f"the formula has a {role}() term; leave out the option {option}.")
            sources = (*getattr(parts, role), f"`{column_for(option)}`")
            parts = dataclasses.replace(parts, **{role: sources})
    if len(parts.cluster) > 1:
        raise ValueError("errors are clustered in one way only; give cluster() one column.")
    return parts


def _gather(
    sources: list[str], source: Source, variables: Mapping[str, Any], raw: dict[str, pd.Series]
) -> tuple[dict[str, Any], Scope]:
    """Add the columns that are read to `raw`, and return the caller's values and code."""
    constants, scope = {}, Scope()
    for text in sources:
        for name in names_in(text, source.names, called=True):
            value = variables.get(name)
            is_code = callable(value) or (name in MODULES and hasattr(value, "__spec__"))
            if is_code and not is_known(name, value):
                scope[name] = value
        for name in names_in(text, source.names):
            if name in raw:
                continue
            if name in source.names:
                raw[name] = source.column(name)
            elif name in variables and not is_known(name, value := variables[name]):
                shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
                if shape == (source.size,):
                    raw[name] = source.aligned(name, value)
                elif isinstance(value, pd.DataFrame) and len(value) == source.size:
                    # Its columns would not follow the rows that are dropped, sorted or new.
                    raise ValueError(
                        f"{label(text)} reads the frame {name}; name its columns without it."
                    )
                elif is_plain(value) and len(shape) < 2:
                    constants[name] = copy.deepcopy(value)
                else:
                    scope[name] = value
            elif name == label(text) or name not in BUILT_IN | MODULES | _TYPES:
                raise ValueError(f"{source.lacks(name)}, and no variable has that name.")
    return constants, scope


def _plain_frame(raw: Mapping[str, pd.Series], is_kept: np.ndarray) -> pd.DataFrame:
    columns = {name: _frames.plain(name, column.loc[is_kept]) for name, column in raw.items()}
    return pd.DataFrame(columns, index=range(int(is_kept.sum())))


def _weights(column: pd.Series) -> np.ndarray:
    plain = _frames.plain("weights", column)
    is_bad = np.ones(len(plain), bool)
    if plain.dtype.kind in "bif":
        is_bad = ~(np.isfinite(plain.to_numpy(float)) & (plain.to_numpy(float) >= 0))
    if is_bad.any():
        raise ValueError(
            f"the weight of row {column.index[int(is_bad.argmax())]} is "
            f"{plain.tolist()[is_bad.argmax()]!r}; weights are finite numbers, not negative."
        )
    return plain.to_numpy(float)


def new_rows(
    coding: Coding, source: Source, sources: list[str], given: Mapping[str, Any]
) -> tuple[pd.DataFrame, np.ndarray]:
    """The columns that `sources` read in the complete rows of a new frame, and which those are.

    Args:
        given: For "offset" and "strata": None, a column's name or an array.
    """
    raw, options = {}, {column_for(option): option for option in given}
    for name in coding.variables(sources):
        if (option := options.pop(name, None)) is None:
            raw[name] = source.column(name)
        elif given[option] is None:
            raise ValueError(
                f"the fit had {option} as an array; pass {option}= for these rows too."
            )
        else:
            raw[name] = source.aligned(option, given[option])
    if unused := [option for option in options.values() if given[option] is not None]:
        raise ValueError(f"the fit was not given the option {unused[0]}; leave it out here too.")
    is_whole = ~np.any([np.zeros(source.size, bool), *map(_frames.is_missing, raw.values())], 0)
    columns, in_factors = _plain_frame(raw, is_whole), coding.variables(coding.factors)
    for name in raw if is_whole.any() else ():
        kind, values, levels = coding.columns[name]
        if levels and name not in in_factors:
            # A group may be new.
            kind, values = "text" if isinstance(levels[0], str) else "number", np.zeros(0)
        columns[name] = _frames.conformed(name, columns.loc[:, name], (kind, values, levels))
    return columns, is_whole


def chosen(where: Any, is_used: np.ndarray, index: pd.Index | None) -> np.ndarray:
    """Which of the fitted rows a mask of the whole frame picks."""
    source = Source(pd.DataFrame(index=range(len(is_used)) if index is None else index))
    source.index = index
    # The frame's columns are gone, so a name is refused as any other single value is.
    where = np.asarray(where) if isinstance(where, str) else where
    mask = source.aligned("where", where).loc[is_used]
    is_chosen = ~_frames.is_missing(mask)
    flags = _frames.plain("where", mask.loc[is_chosen])
    if flags.dtype != bool or not flags.any():
        raise ValueError("where must be Boolean, and true in some row that was fitted.")
    is_chosen[is_chosen] = flags.to_numpy()
    return is_chosen
