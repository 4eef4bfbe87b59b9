"""Fits from a formula and a pandas or polars frame: in the clone, ``pip install ".[formula]"``."""

# ruff: noqa: E402
from jlogit._core.extras import require

require("formulaic", "formula")
require("narwhals", "formula")

from jlogit.formula._fit import cross_validate, fit
from jlogit.formula._result import Arrays, Result
from jlogit.formula._tables import Table

__all__ = ["Arrays", "Result", "Table", "cross_validate", "fit"]
