"""The names that every formula knows: formulaic's transforms, NumPy's, and some of R's.

A result that came from a file may call these and nothing else. So none may run code that its
arguments name, or touch a file.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS, natural_cubic_spline, stateful_transform


class Categories(NamedTuple):
    """Values that are marked as categories, with any wishes for their coding."""

    values: Any
    contrasts: Any = None
    levels: Sequence[Any] | None = None
    is_ordered: bool = False
    first: Any = None


def _categories(values: Any, contrasts: Any = None, *, levels: Any = None) -> Categories:
    return Categories(values, contrasts, levels)


def _factor(values: Any, levels: Any = None, *, ordered: bool = False) -> Categories:
    return Categories(values, None, levels, ordered)


def _relevel(values: Any, ref: Any) -> Categories:
    return (values if isinstance(values, Categories) else Categories(values))._replace(first=ref)


def _log(x: Any, base: Any = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


@stateful_transform
def _natural_spline(x: Any, df: int = 1, knots: Any = None, _state: Any = None) -> Any:
    """A basis that, with an intercept, spans the same curves as R's `ns`."""
    if knots is None and df == 1:
        return x
    if knots is None and not _state:
        knots = np.quantile(x, np.linspace(0, 1, df + 1)[1:-1])
    return natural_cubic_spline(x, knots=knots, constraints="center", _state=_state)


@stateful_transform
def _cut(
    x: Any, bins: Any = None, *, breaks: Any = None, _state: Any = None, **options: Any
) -> Any:
    """`pandas.cut`, which keeps the edges that it chose for the fitted rows."""
    bins = breaks if bins is None else bins
    if np.ndim(bins) == 0:
        bins = _state["bins"] = _state["bins"] if _state else pd.cut(x, bins, retbins=True)[1]
    return pd.cut(x, bins, **options)


@stateful_transform
def _quantile_cut(x: Any, q: Any, labels: Any = None, _state: Any = None, **options: Any) -> Any:
    """Likewise for `pandas.qcut`."""
    if not _state:
        _state["bins"] = pd.qcut(x, q, retbins=True, **options)[1]
    return pd.cut(x, _state["bins"], labels=labels, include_lowest=True)


_FORMULAIC = "bs cc cr cs center poly scale standardize I Treatment Poly Sum Helmert Diff"
_CONTRASTS = "treatment SAS sum helmert diff poly custom"
_NUMPY = {name: value for name, value in vars(np).items() if isinstance(value, np.ufunc)}
_NUMPY |= {"where": np.where, "clip": np.clip, "isin": np.isin, "round": np.round}
_NUMPY |= {"pi": np.pi, "inf": np.inf}
_PLAIN = "abs sqrt exp exp2 expm1 log1p log2 log10 sin cos floor round pi"

BUILT_IN: dict[str, Any] = {
    **{name: TRANSFORMS[name] for name in _FORMULAIC.split()},
    **{f"contr.{name}": getattr(TRANSFORMS["contr"], name) for name in _CONTRASTS.split()},
    **{f"np.{name}": value for name, value in _NUMPY.items()},
    **{name: _NUMPY[name] for name in _PLAIN.split()},
    "pd.cut": _cut,
    "pd.qcut": _quantile_cut,
    "C": _categories,
    "factor": _factor,
    "ordered": lambda values, levels=None: _factor(values, levels, ordered=True),
    "relevel": _relevel,
    "ns": _natural_spline,
    "cut": _cut,
    "c": lambda *values: list(values),
    "ifelse": np.where,
    "log": _log,
    "pmin": lambda *values: functools.reduce(np.minimum, values),
    "pmax": lambda *values: functools.reduce(np.maximum, values),
    "mean": np.mean,
    "median": np.median,
    "sd": lambda x: np.std(x, ddof=1),
    "TRUE": True,
    "FALSE": False,
    "Inf": np.inf,
}
# What the first parts of dotted names stand for, in a formula that may run any code.
MODULES: dict[str, Any] = {"np": np, "pd": pd, "contr": TRANSFORMS["contr"]}


def is_known(name: str, value: Any) -> bool:
    """Whether a caller's variable is what a formula means by its name anyway."""
    return any(value is known[name] for known in (BUILT_IN, MODULES, TRANSFORMS) if name in known)
