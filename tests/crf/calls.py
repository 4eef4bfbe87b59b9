"""A small call of each function, for the table of transformations."""

import jax
import numpy as np

from jlogit import crf

PAIRS, TAGS = np.array([[0.4, -0.7], [0.1, 0.9]]), np.arange(12) % 2
ALLOWED = (TAGS[:, None] == np.arange(2)) | (np.arange(12) % 3 == 0)[:, None]


def chain(x):
    return crf.Chain(x, PAIRS)


CALLS = {
    "crf.log_partition": lambda x: crf.log_partition(chain(x)),
    "crf.score": lambda x: crf.score(chain(x), TAGS),
    "crf.log_prob": lambda x: crf.log_prob(chain(x), TAGS),
    "crf.partial_log_prob": lambda x: crf.partial_log_prob(chain(x), ALLOWED),
    "crf.marginals": lambda x: crf.marginals(chain(x)),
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
UNDIFFERENTIABLE = {"crf.marginal_decode", "crf.sample"}
