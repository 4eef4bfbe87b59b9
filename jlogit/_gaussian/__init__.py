"""Gaussian beliefs about a row model's weights: their fits and their predictions."""

from jlogit._gaussian.belief import Belief

__all__ = ["Belief"]
