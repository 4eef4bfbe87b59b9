"""Fitting data that is larger than memory, in passes over its batches."""

from jlogit.regression._batches.fit import fit_batches

__all__ = ["fit_batches"]
