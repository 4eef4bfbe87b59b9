"""Rules for integrals against a normal distribution, in one dimension and in several."""
