"""Linear-chain conditional random fields, on scores from any source."""

from jlogit.crf._chain import Chain
from jlogit.crf._inference import log_partition, log_prob, marginals, score, viterbi

__all__ = ["Chain", "log_partition", "log_prob", "marginals", "score", "viterbi"]
