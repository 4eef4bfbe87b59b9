"""The public data and the reference answers by which tests and benchmarks judge jlogit."""
