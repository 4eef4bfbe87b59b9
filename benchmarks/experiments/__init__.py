"""Experiments on the claims of Banerjee's paper. docs/experiments.md reports them."""
