"""Every path of a small chain, in float64."""

import dataclasses
import itertools

import jax
import numpy as np
from scipy import special

from jlogit import crf

TIME, TAGS = 5, 3


def random_chain(seed, scale, forbidden, *, edges=False, packed=False):
    """A chain with random holes in its mask, NaN under them, and some scores at -inf."""
    rng = np.random.default_rng(seed)

    def scores(*shape, share=forbidden):
        values = rng.normal(0, scale if rng.random() < 0.7 else 1, shape)
        return np.where(rng.random(shape) < share, -np.inf, values).astype(np.float32)

    mask = rng.random(TIME) < 0.8
    emissions = np.where(mask[:, None], scores(TIME, TAGS, share=forbidden / 3), np.nan)
    pairs = scores(TIME - 1, TAGS, TAGS, share=forbidden / 3) if edges else None
    shared = scores(TAGS, TAGS), scores(TAGS), scores(TAGS)
    return crf.Chain(emissions, *shared, mask, pairs, rng.random(TIME) < 0.4 if packed else None)


def rival(chain, seed, scale, forbidden):
    """Another chain with the same mask and resets. It has edges just when `chain` has none."""
    other = random_chain(seed + 1, scale, forbidden, edges=chain.edges is None)
    emissions = np.where(np.isnan(other.emissions), 0, other.emissions)
    return dataclasses.replace(other, emissions=emissions, mask=chain.mask, resets=chain.resets)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class Enumeration:
    def __init__(self, chain):
        time, tags = chain.emissions.shape
        self.chain = chain
        self.used = np.arange(time) if chain.mask is None else np.flatnonzero(chain.mask)
        self.paths = np.full((tags ** len(self.used), time), -1)
        self.paths[:, self.used] = list(itertools.product(range(tags), repeat=len(self.used)))
        ids = np.zeros(time) if chain.resets is None else np.cumsum(chain.resets)
        self.sequences = [self.used[ids[self.used] == i] for i in np.unique(ids[self.used])]
        self.steps = [step for used in self.sequences for step in itertools.pairwise(used)]
        self.scores = sum(map(self.scores_of, self.sequences), np.zeros(len(self.paths)))
        self.log_partition = np.logaddexp.reduce(self.scores)
        self.is_legal = self.log_partition > -np.inf
        self.log_probs = self.scores - (self.log_partition if self.is_legal else 0)
        self.probs = np.exp(self.log_probs)
        self.entropy = special.entr(self.probs).sum()
        self.one_hot = self.paths[..., None] == np.arange(tags)
        self.marginals = np.einsum("p,ptk->tk", self.probs, self.one_hot)
        self.pairs = np.zeros((time - 1, tags, tags))
        for before, after in self.steps:
            both = self.one_hot[:, before], self.one_hot[:, after]
            self.pairs[after - 1] = np.einsum("p,pi,pj->ij", self.probs, *both)

    def scores_of(self, used):
        chain, path = self.chain, self.paths.T
        terms = [np.zeros(len(self.paths)), *(chain.emissions[t, path[t]] for t in used)]
        for before, after in itertools.pairwise(used):
            terms.append(chain.transitions[path[before], path[after]])
            if chain.edges is not None:
                terms.append(chain.edges[after - 1, path[before], path[after]])
        if chain.start is not None:
            terms += [chain.start[path[used[0]]], chain.end[path[used[-1]]]]
        return np.sum(terms, 0, dtype=np.float64)

    def index(self, paths):
        """Where each of `paths` stands in the enumeration."""
        matches = (paths[..., None, :] == self.paths).all(-1)
        assert matches.any(-1).all()
        return matches.argmax(-1)

    def best_scores(self, k):
        return np.sort(np.append(self.scores, np.full(k, -np.inf)))[::-1][:k]

    def partial_log_prob(self, allowed):
        agrees = (self.one_hot & allowed).any(-1)[:, self.used].all(-1)
        return self.log_mass(agrees)

    def log_mass(self, agrees):
        return np.logaddexp.reduce(np.where(agrees, self.log_probs, -np.inf))

    def span_log_prob(self, tags, start, stop):
        if not ((start <= self.used) & (self.used < stop)).any():
            return 0
        return self.log_mass((self.paths == tags)[:, start:stop].all(1))

    def kl(self, other):
        legal = self.scores > -np.inf
        gaps = self.log_probs[legal] - other.log_probs[legal]
        return np.inf if np.isinf(gaps).any() else self.probs[legal] @ gaps
