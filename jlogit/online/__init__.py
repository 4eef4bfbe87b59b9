"""Learning from a stream, with each row predicted before it is learned."""

from jlogit.online._adf import adf
from jlogit.online._bandit import run_bandit, thompson
from jlogit.online._bounds import Bounds, bounds, regret
from jlogit.online._descent import gradient_descent
from jlogit.online._learner import Learner, run
from jlogit.online._mixture import adaptive, guarded, mixture
from jlogit.online._replay import replay
from jlogit.online._report import Info, StreamWarning
from jlogit.online._smc import smc
from jlogit.online._svi import svi

__all__ = [
    "Bounds",
    "Info",
    "Learner",
    "StreamWarning",
    "adaptive",
    "adf",
    "bounds",
    "gradient_descent",
    "guarded",
    "mixture",
    "regret",
    "replay",
    "run",
    "run_bandit",
    "smc",
    "svi",
    "thompson",
]
