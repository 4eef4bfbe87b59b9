"""Plots of models and their results. For matplotlib, run ``pip install ".[plot]"`` in the clone.

Each function draws on the matplotlib axes `ax`, or on a new figure sized for its content, and
returns the axes.
"""

from jlogit.plot._chains import marginals, transitions
from jlogit.plot._curves import calibration, cumulative_loss, links, losses
from jlogit.plot._forest import forest
from jlogit.plot._surface import decision_surface
from jlogit.plot._weights import coefficients, penalty_path

__all__ = [
    "calibration",
    "coefficients",
    "cumulative_loss",
    "decision_surface",
    "forest",
    "links",
    "losses",
    "marginals",
    "penalty_path",
    "transitions",
]
