"""How a fit ended."""

import enum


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
    """The optimum was found, but its dtype cannot express it on columns so far from zero."""
    INVALID_INPUT = 6
    """A value that raises `ValueError` outside a trace. The result is NaN."""
    OUTLIERS = 7
    """Some rows are so large that rounding hides the others."""


class ConvergenceWarning(UserWarning):
    """A fit ended without converging; the message gives the cause."""
