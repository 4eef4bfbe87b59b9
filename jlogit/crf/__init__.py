"""Linear-chain conditional random fields, on scores from any source."""

from jlogit.crf._chain import Chain, batch_shape, batched_fields, checked, sizes
from jlogit.crf._decoding import MAX_PATHS, marginal_decode, sample, top_k, viterbi
from jlogit.crf._inference import (
    entropy,
    kl,
    log_partition,
    log_prob,
    marginals,
    pair_marginals,
    partial_log_prob,
    score,
)
from jlogit.crf._schemes import SCHEMES, Constraints, allowed_transitions, constrain, split_tag

__all__ = [
    "Chain",
    "Constraints",
    "allowed_transitions",
    "constrain",
    "entropy",
    "kl",
    "log_partition",
    "log_prob",
    "marginal_decode",
    "marginals",
    "pair_marginals",
    "partial_log_prob",
    "sample",
    "score",
    "top_k",
    "viterbi",
]
