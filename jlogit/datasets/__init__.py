"""Small real data sets that need no download. `NOTICE`, beside this file, gives their credit."""

from jlogit.datasets._tables import Table, breast_cancer, digits
from jlogit.datasets._text import Sequences, word_boundaries

__all__ = ["Sequences", "Table", "breast_cancer", "digits", "word_boundaries"]
