"""Linear-chain conditional random fields, on scores from any source."""

from jlogit.crf._chain import Chain, batch_shape, batched_fields, checked, sizes
from jlogit.crf._confidence import log_marginals, span_log_prob
from jlogit.crf._decoding import MAX_PATHS, marginal_decode, sample, top_k, viterbi
from jlogit.crf._entities import Entity, Grammar, entities
from jlogit.crf._forbidden import check_path
from jlogit.crf._host import viterbi_on_host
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
from jlogit.crf._lanes import Lanes
from jlogit.crf._losses import softmax_margin_loss, weighted_loss
from jlogit.crf._packing import resets_from_ids, sequence_log_probs
from jlogit.crf._schemes import SCHEMES, Constraints, allowed_transitions, constrain, split_tag
from jlogit.crf._segment_tags import segment_types, to_segmentation, to_spans, to_tags
from jlogit.crf._segments import Segmentation, Segments
from jlogit.crf._spelling import (
    IllegalTag,
    advice,
    convert_tags,
    find_illegal_tags,
    is_whole,
    read_chunks,
    repair_tags,
)

__all__ = [
    "Chain",
    "Constraints",
    "Entity",
    "IllegalTag",
    "Segmentation",
    "Segments",
    "allowed_transitions",
    "check_path",
    "constrain",
    "convert_tags",
    "entities",
    "entropy",
    "find_illegal_tags",
    "kl",
    "log_marginals",
    "log_partition",
    "log_prob",
    "marginal_decode",
    "marginals",
    "pair_marginals",
    "partial_log_prob",
    "repair_tags",
    "resets_from_ids",
    "sample",
    "score",
    "segment_types",
    "sequence_log_probs",
    "softmax_margin_loss",
    "span_log_prob",
    "to_segmentation",
    "to_spans",
    "to_tags",
    "top_k",
    "viterbi",
    "weighted_loss",
]
