"""A small call of each function, for the table of transformations."""

import jax
import jax.numpy as jnp
import numpy as np

from jlogit import crf

PAIRS, TAGS = np.array([[0.4, -0.7], [0.1, 0.9]]), np.arange(12) % 2
ALLOWED = (TAGS[:, None] == np.arange(2)) | (np.arange(12) % 3 == 0)[:, None]


def chain(x):
    return crf.Chain(x, PAIRS)


def packed(x):
    return crf.Chain(x, PAIRS, PAIRS[0], PAIRS[1], resets=np.arange(12) % 5 == 0)


def segments(x):
    return crf.Segments(x.reshape(6, 2, 2), PAIRS, 5)


def segmentation(x):
    return crf.to_segmentation(jnp.where(x[:, 0] > 0, 1, 0), ["O", "B-X"])


GOLD = crf.Segmentation(np.array([1, 1, 1, 0, 0, -1]), np.array([1, 0, 1, 1, 0, 0]))
CALLS = {
    "crf.Segments": lambda x: jnp.hstack(
        [
            crf.log_partition(segments(x)),
            crf.log_prob(segments(x), GOLD),
            crf.marginals(segments(x)).ravel(),
            crf.entropy(segments(x)),
            crf.viterbi(segments(x))[1],
            crf.score(segments(x), crf.sample(jax.random.key(0), segments(x))),
        ]
    ),
    "crf.to_segmentation": lambda x: segmentation(x).tags,
    "crf.to_tags": lambda x: crf.to_tags(segmentation(x), ["O", "I-X", "B-X"], scheme="IOB1"),
    "crf.log_partition": lambda x: crf.log_partition(chain(x)),
    "crf.score": lambda x: crf.score(chain(x), TAGS),
    "crf.log_prob": lambda x: crf.log_prob(chain(x), TAGS),
    "crf.partial_log_prob": lambda x: crf.partial_log_prob(chain(x), ALLOWED),
    "crf.marginals": lambda x: crf.marginals(chain(x)),
    "crf.log_marginals": lambda x: crf.log_marginals(packed(x)),
    "crf.span_log_prob": lambda x: crf.span_log_prob(packed(x), TAGS, [0, 3], [2, 9]),
    "crf.sequence_log_probs": lambda x: crf.sequence_log_probs(packed(x), TAGS),
    "crf.weighted_loss": lambda x: crf.weighted_loss(packed(x), TAGS, token_weights=x[:, 0] ** 2),
    "crf.softmax_margin_loss": lambda x: crf.softmax_margin_loss(
        packed(x), TAGS, costs=x[0, 0] ** 2
    ),
    "crf.resets_from_ids": lambda x: crf.resets_from_ids(x.argmax(1)).astype(np.int32),
    "crf.pair_marginals": lambda x: crf.pair_marginals(chain(x)),
    "crf.entropy": lambda x: crf.entropy(chain(x)),
    "crf.kl": lambda x: crf.kl(chain(x), chain(x[::-1])),
    "crf.viterbi": lambda x: crf.viterbi(chain(x))[1],
    "crf.top_k": lambda x: crf.top_k(chain(x), 3)[1],
    "crf.marginal_decode": lambda x: crf.marginal_decode(chain(x)),
    "crf.sample": lambda x: crf.sample(jax.random.key(0), chain(x), 2),
    "crf.constrain": lambda x: crf.score(
        crf.constrain(crf.Chain(x, x[:2]), crf.Constraints(~np.eye(2, dtype=bool))), TAGS
    ),
}
UNDIFFERENTIABLE = {
    "crf.to_segmentation",
    "crf.to_tags",
    "crf.marginal_decode",
    "crf.sample",
    "crf.resets_from_ids",
}
