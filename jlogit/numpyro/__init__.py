"""For NumPyro's users: distributions of labels, tag sequences and beliefs, and sequential SVI."""

from jlogit._numpyro.batches import Blank, Constant
from jlogit._numpyro.distributions import Labels, Paths, as_distribution
from jlogit._numpyro.sequential import SequentialInfo, SequentialState, SequentialSVI

__all__ = [
    "Labels",
    "Paths",
    "SequentialInfo",
    "SequentialSVI",
    "SequentialState",
    "as_distribution",
]
