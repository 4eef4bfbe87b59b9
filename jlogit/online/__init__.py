"""Learning from a stream, with each row predicted before it is learned."""

from jlogit.online._adf import ADF, ADFState, adf
from jlogit.online._bandit import run_bandit, thompson
from jlogit.online._bounds import Bounds, bounds, regret
from jlogit.online._descent import DescentState, GradientDescent, gradient_descent
from jlogit.online._learner import Learner, run
from jlogit.online._mixture import (
    Filters,
    Guarded,
    Mixture,
    MixtureState,
    adaptive,
    guarded,
    mixture,
)
from jlogit.online._numpyro_svi import NumPyroSVI, NumPyroSVIState, numpyro_svi
from jlogit.online._replay import Replay, ReplayState, replay
from jlogit.online._report import Info, StreamWarning
from jlogit.online._smc import SMC, Cloud, SMCState, smc
from jlogit.online._svi import SVI, SVIState, svi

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
    "numpyro_svi",
    "regret",
    "replay",
    "run",
    "run_bandit",
    "smc",
    "svi",
    "thompson",
]
