"""Learning from a stream, with each row predicted before it is learned."""

from jlogit.online._learner import Info, Learner, run
from jlogit.online._svi import svi

__all__ = ["Info", "Learner", "run", "svi"]
