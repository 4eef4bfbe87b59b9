"""The values of a formula's expressions, such as ``np.log(dose)``, on the columns of a frame.

An expression's tree is walked here, and not handed to `eval`, for two reasons. Whatever does not
have a value for each row, such as ``dose.mean()`` or a caller's variable, is remembered from the
fit, so new rows are coded as the fitted ones were. And a stored formula is only data: without a
`Scope` it gets arithmetic, comparisons and the functions of `_functions`, and runs no other code.
"""

import ast
import builtins
import copy
import dataclasses
import difflib
import functools
import importlib
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from jlogit.formula._functions import BUILT_IN, MODULES

QUOTED = re.compile(r"""`[^`]*`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")

_ROW_BY_ROW = (
    "Python's and, or, not, in, if, min and max do not work row by row; write (a > 1) & (b > 1), "
    "|, ~a, np.isin(a, c(1, 2)), ifelse, pmin or pmax."
)

_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: np.float_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_OPERATORS = _ARITHMETIC | {
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Invert: np.logical_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Scope(dict[str, Any]):
    """The caller's functions and modules. Having one, a formula may run any code."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A module cannot be pickled, but its name can.
        modules = {key: v.__name__ for key, v in self.items() if isinstance(v, ModuleType)}
        return _scope, ({key: v for key, v in self.items() if key not in modules}, modules)


def _scope(values: dict[str, Any], modules: dict[str, str]) -> Scope:
    return Scope(values | {key: importlib.import_module(name) for key, name in modules.items()})


def label(source: str) -> str:
    """The name that formulaic gives a factor."""
    return source[1:-1] if re.fullmatch(r"`[^`]*`", source) else source


def tree(source: str, columns: Collection[str]) -> ast.expr:
    """The expression, with a plain `ast.Name` for each column however it was spelled."""
    if source in columns:
        return ast.Name(source, ast.Load())
    quoted: dict[str, str] = {}
    if not source.isascii():
        # Python's parser rewrites some letters, such as the micro sign.
        spellings = ((unicodedata.normalize("NFKC", str(name)), name) for name in columns)
        quoted |= {parsed: name for parsed, name in spellings if parsed not in columns}

    def placeholder(found: re.Match[str]) -> str:
        if found[0][0] != "`":
            return found[0]
        quoted[name := f"_quoted_{len(quoted)}_"] = found[0][1:-1]
        return name

    class Names(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            match node:
                case ast.Name(name):
                    return ast.Name(quoted.get(name, name), node.ctx)
                case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                    return ast.Name(name, ast.Load())
                case ast.Attribute() if ast.unparse(node) in columns:
                    return ast.Name(ast.unparse(node), ast.Load())
            return self.generic_visit(node)

    text = re.sub(r"\bas\.factor\(", "factor(", QUOTED.sub(placeholder, source)).strip()
    try:
        return Names().visit(ast.parse(f"({text})", mode="eval").body)
    except SyntaxError:
        raise ValueError(
            f"cannot read {source!r} in the formula; put a name with spaces or signs in backticks."
        ) from None


def _names(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is called or is the module of a built-in function."""
    match node:
        case ast.Name(name):
            yield name, False
        case ast.Attribute(ast.Name(name)) if ast.unparse(node) in BUILT_IN:
            yield name, True
        case ast.Lambda() | ast.ListComp() | ast.GeneratorExp():
            inner = list(ast.walk(node))
            own = {part.arg for part in inner if isinstance(part, ast.arg)}
            own |= {p.id for p in inner if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)}
            found = (pair for child in ast.iter_child_nodes(node) for pair in _names(child))
            yield from (pair for pair in found if pair[0] not in own)
        case _:
            for child in ast.iter_child_nodes(node):
                is_called = isinstance(node, ast.Call) and child is node.func
                if is_called and isinstance(child, ast.Name):
                    yield child.id, True
                else:
                    yield from _names(child)


def names_in(source: str, columns: Collection[str], *, called: bool = False) -> list[str]:
    """The names of the values that an expression reads, or of the functions that are `called`."""
    found = _names(tree(source, columns))
    return list(dict.fromkeys(name for name, is_called in found if is_called == called))


def unknown(name: str, columns: Collection[Any]) -> str:
    near = difflib.get_close_matches(name, list(map(str, columns)), 1)
    return f"the frame has no column {name!r}" + (f" (it has {near[0]!r})" if near else "")


@dataclasses.dataclass
class Evaluator:
    """Evaluates expressions on `columns`.

    Attributes:
        constants: The values that are remembered, by their expression.
        states: What each stateful transform, such as a spline, has learned.
        own_names: The names that meant the caller's own objects when the model was fitted.
        scope: Those objects, or None if the formula may run no code.
        learns: Whether these are the rows that are being fitted.
        extends: Whether a B-spline may pass its bounds, as a derivative at a bound must.
    """

    columns: pd.DataFrame
    constants: dict[str, Any]
    states: dict[str, Any]
    own_names: Collection[str]
    scope: Mapping[str, Any] | None
    learns: bool = False
    extends: bool = False

    def __call__(self, source: str) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._remembered(tree(source, self.columns))
        except Exception as error:
            cause = _ROW_BY_ROW if "truth value of a" in str(error) else error
            raise ValueError(f"cannot compute {label(source)}: {cause}") from error

    def _remembered(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name) and node.id in self.columns:
            return self.columns[node.id]
        if (key := ast.unparse(node)) in self.constants:
            return self.constants[key]
        value = self._value(node)
        if self.learns and not _is_lookup_table(value):
            kept = value.to_numpy() if isinstance(value, pd.Series | pd.Index) else value
            if not _has_rows(kept, len(self.columns)) and is_plain(kept):
                self.constants[key] = copy.deepcopy(kept)
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name() | ast.Attribute() if self._is_built_in(node):
                return BUILT_IN[ast.unparse(node)]
            case ast.List(items) | ast.Tuple(items):
                return list(map(self._remembered, items))
            case ast.Compare() if any(map(_is_logical, (node.left, *node.comparators))):
                raise ValueError(
                    "& and | bind more tightly than a comparison; write (a > 1) & (b > 1)."
                )
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                return self._operate(op, left, right)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._operate(op, operand)
            case ast.Call(function, args, keywords) if all(k.arg for k in keywords):
                return self._call(node, function, args, keywords)
        return self._code(node)

    def _is_built_in(self, node: ast.expr) -> bool:
        name = ast.unparse(node)
        return name in BUILT_IN and name.split(".")[0] not in self.own_names

    def _operate(self, op: ast.AST, *nodes: ast.expr) -> Any:
        values = list(map(self._remembered, nodes))
        if type(op) in _ARITHMETIC:
            # NumPy would add Booleans as a logical or, and let a product of integers wrap around.
            kinds, dtype = ("bi", float) if isinstance(op, ast.Mult) else ("b", int)
            for i, value in enumerate(values):
                if isinstance(value, pd.Series | np.ndarray) and value.dtype.kind in kinds:
                    values[i] = value.astype(dtype)
        return _OPERATORS[type(op)](*values)

    def _call(
        self, node: ast.expr, called: ast.expr, args: list[ast.expr], keywords: list[ast.keyword]
    ) -> Any:
        function = self._value(called) if self._is_built_in(called) else self._code(called)
        options = {str(keyword.arg): self._remembered(keyword.value) for keyword in keywords}
        if isinstance(function, np.ufunc) and (len(args) > function.nin or "out" in options):
            # NumPy would take the extra one as the place for its result, and overwrite a column.
            raise ValueError(f"{ast.unparse(called)} takes {function.nin} of these arguments.")
        if getattr(function, "__is_stateful_transform__", False):
            key = ast.unparse(node)
            options["_state"] = self.states.setdefault(key, {}) if self.learns else self.states[key]
        if self.extends and function is BUILT_IN["bs"]:
            function = functools.partial(function, extrapolation="extend")
        return function(*map(self._remembered, args), **options)

    def _code(self, node: ast.expr) -> Any:
        if self.scope is None:
            raise ValueError(
                f"{ast.unparse(node)} is code, which a loaded result does not run. If you trust "
                "the file, use result.trusted(), giving it any functions of your own by name."
            )
        if isinstance(node, ast.Attribute):
            return getattr(self._remembered(node.value), node.attr)
        known = {**MODULES, **self.constants, **self.scope}
        if not isinstance(node, ast.Name):
            code = compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval")
            columns = {str(name): column for name, column in self.columns.items()}
            return eval(code, {**BUILT_IN, **known, **columns})
        if node.id in known:
            return known[node.id]
        if node.id in self.own_names:
            raise ValueError(f"it needs your {node.id}; use result.trusted({node.id}=...).")
        if hasattr(builtins, node.id):
            return getattr(builtins, node.id)
        raise ValueError(f"there is no function or variable named {node.id!r}.")


def _is_logical(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        is_column = isinstance(value, list) and len(value) == count
        return is_column or any(_has_rows(item, count) for item in items)
    return isinstance(value, np.ndarray) and value.shape[:1] == (count,)


def _is_lookup_table(value: Any) -> bool:
    """Whether `value` is a table to look things up in, which an array could not replace."""
    return isinstance(value, pd.Series) and value.index.dtype.kind != "f"


def is_plain(value: Any) -> bool:
    """Whether a file can hold `value`."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if type(value) is dict:
        return all(type(key) in (str, int) and is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
