"""How a fit ended, and the one way to say so."""

import abc
import enum
import inspect
import warnings
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Bool

from jlogit._core.arrays import is_traced
from jlogit._core.backend import xp


class Status(enum.IntEnum):
    """How a fit ended. A result holds the code as an array, which compares equal to these."""

    CONVERGED = 0
    MAX_STEPS = 1
    """The step limit came first."""
    STALLED = 2
    """Rounding stopped progress before the optimum."""
    SEPARATED = 3
    """The loss keeps falling along some direction, so no finite estimate exists."""
    EMPTY_CLASS = 4
    """A declared class has no rows, so its intercept has no finite estimate."""
    IMPRECISE = 5
    """The dtype cannot express the optimum: columns lie far from zero, or nearly cancel."""
    INVALID_INPUT = 6
    """A value that raises `ValueError` outside a trace. The result is NaN."""
    OUTLIERS = 7
    """Some rows are so large that rounding hides the others."""
    UNMIXED = 8
    """A sampler's chains diverged, disagree or hold too few effective draws."""


class ConvergenceWarning(UserWarning):
    """A fit ended without converging; the message gives the cause."""


class Result(abc.ABC):
    """What every fit has: a `status`, `converged` and `explain`."""

    @property
    def converged(self) -> Bool[Array, "..."]:
        status = self._status
        if isinstance(status, jax.Array) and not (is_traced(status) or status.committed):
            # Comparing in JAX would compile.
            return jax.device_put(np.asarray(status) == Status.CONVERGED.value)
        return status == Status.CONVERGED.value

    def explain(self) -> str:
        """How one concrete fit ended, in words, with a remedy if it failed."""
        return self._explain(self._one_status())

    @abc.abstractmethod
    def _explain(self, status: Status) -> str: ...

    @property
    def _status(self) -> Any:
        # Some results store their status and others derive it.
        return cast(Any, self).status

    def _one_status(self) -> Status:
        if np.ndim(self._status):
            raise ValueError("this is a stack of fits; pick one with jax.tree.map first.")
        return Status(int(self._status))


BAD_VALUE = "the input holds a bad value; the call names it outside jit and vmap."


def outcome(converged: Array, is_bad: Array | bool, ran_out: Array | bool = True) -> Array:
    """The status of an iteration that converged, met a bad value, ran out of steps or stalled."""
    unfinished = xp.where(ran_out, Status.MAX_STEPS.value, Status.STALLED.value)
    status = xp.where(converged, Status.CONVERGED.value, unfinished)
    return xp.where(is_bad, Status.INVALID_INPUT.value, status).astype(np.int32)


def has_failed(result: Result) -> bool:
    """Whether a result is concrete, and it or any fit in its stack did not converge."""
    return not is_traced(result._status) and bool(np.asarray(result._status).any())


def warn_unless_converged(result: Result) -> None:
    if has_failed(result):
        warn(result.explain())


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Warn at the line that called into jlogit, however deep the cause lies."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jlogit."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
