"""NumPyro distributions and the sequential engine. NumPyro is slow to load, so import it late."""
