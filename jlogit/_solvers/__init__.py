"""Minimisers of a sum of row losses of linear scores, plus a penalty. They know no model."""
