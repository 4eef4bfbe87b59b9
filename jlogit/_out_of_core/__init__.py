"""Fitting data that is larger than memory, in passes over its batches."""

from jlogit._out_of_core.fit import fit_batches

__all__ = ["fit_batches"]
