"""The semi-Markov recursions for one sequence, at ``longest x tags + tags²`` terms a position.

One pass runs from the end, and chooses a segment's length apart from its tag:

``begun[t, k] = logsumexp_l(scores[t, l, k] + ended[t + l + 1, k])``
``ended[t, i] = logsumexp_k(transitions[i, k] + begun[t, k])``

The terms of those sums are the probabilities of a length given its tag, and of a tag given the one
before. Marginals, entropy and draws follow them from the front.

Segments compare messages of different positions, so no one normaliser would keep them all small.
A message is a whole number and a remainder instead. Whole numbers subtract exactly, which lets
large scores and long sequences cancel before anything is rounded. Where a whole number outgrows
the dtype's digits, the pass is redone on the scores that `_levelling` gives.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jlogit._core import control
from jlogit._core.arrays import accumulate
from jlogit.crf import _sweeps
from jlogit.crf._chain import any_of
from jlogit.crf._exact import finite_max, log_softmax, normalise
from jlogit.crf._information import _surprise
from jlogit.crf._levelling import Levels, is_large, level

T = TypeVar("T")


class Row(NamedTuple):
    """One sequence. Only `given` may hold bad values: NaN, or scores above `largest`."""

    given: Float[Array, "time longest tags"]
    largest: Float[Array, ""]
    transitions: Float[Array, "tags tags"]
    length: Int[Array, ""]
    levels: Levels | None = None

    @property
    def is_inside(self) -> Array:
        """Whether a segment stops by `length`."""
        time, longest, _ = self.given.shape
        return (jnp.arange(time)[:, None] + jnp.arange(longest) < self.length)[..., None]

    @property
    def is_used(self) -> Array:
        return self.is_inside & (self.given <= self.largest)

    @property
    def scores(self) -> Float[Array, "time longest tags"]:
        """`given`, and ``-inf`` where unused. As a field it would be copied for `_guarded`."""
        return jnp.where(self.is_used, self.given, -jnp.inf)

    def scores_at(self, position: Array, given: Float[Array, "longest tags"]) -> Array:
        """One position of `scores`, from that of `given`. A scan that uses it spares a copy."""
        is_inside = (position + jnp.arange(len(given)) < self.length)[:, None]
        return jnp.where(is_inside & (given <= self.largest), given, -jnp.inf)

    def joining(self, position: Array, earlier: Any, later: Any) -> Array:
        """The transitions at `position` between the indexed tags. The first segment takes none."""
        pairs = jnp.where(position > 0, self.transitions[earlier, later], 0)
        return pairs if self.levels is None else pairs + self.levels.gains(position, earlier, later)

    def incoming(self, position: Array) -> Float[Array, "tags tags"]:
        """`joining` for all pairs of tags, transposed."""
        pairs = jnp.where(position > 0, self.transitions.T, 0)
        return pairs if self.levels is None else pairs + self.levels.incoming(position)


class Path(NamedTuple):
    """A segmentation. Where a segment begins, `sizes` is its length; elsewhere it is zero."""

    tags: Int[Array, " time"]
    sizes: Int[Array, " time"]


class Message(NamedTuple):
    """The log-weight ``whole + rest``. Only `rest` has a derivative, or can be ``-inf``."""

    whole: Array
    rest: Array

    def at(self, index: Any) -> "Message":
        return Message(self.whole[index], self.rest[index])

    def plus(self, scores: Array, less: Array) -> Array:
        """``self + scores - less`` for a whole number `less`, with the large parts added first."""
        return ((self.whole - less) + scores) + self.rest

    def share(self, logits: Array) -> Array:
        """The log of a term's share in this sum, given the term less the whole part."""
        # Where the sum is -inf the term is too, and their difference would be NaN.
        return logits - jnp.where(self.rest > -jnp.inf, self.rest, 0)


class Messages(NamedTuple):
    """The result of the pass from the end.

    Attributes:
        begun: ``(time, tags)``, the weight of all from a segment of that tag and start onward.
        ended: ``(time + 1, tags)``, the weight of all that follows a segment of that tag and stop.
        length_logits: The terms of `begun`, less its whole part.
    """

    begun: Message
    ended: Message
    length_logits: Float[Array, "time longest tags"]


def _logsumexp(logits: Array) -> Array:
    return normalise(logits, 0)[1]


def _messages(row: Row, reduce: Callable[[Array], Array] = _logsumexp) -> Messages:
    time, longest, tags = row.given.shape

    def merge(scores: Array, later: Message) -> tuple[Message, Array]:
        whole = jnp.round(finite_max(later.whole + later.rest + scores, 0))
        logits = later.plus(scores, whole)
        return Message(whole[0], reduce(logits)), logits

    # Recomputing a step in reverse mode keeps tags² numbers per position out of memory.
    @jax.checkpoint
    def step(window: Message, here: tuple[Array, Array]) -> tuple[Message, Messages]:
        position, given = here
        begun, logits = merge(row.scores_at(position, given), window)
        ended = merge(row.incoming(position), begun.at(jnp.s_[:, None]))[0]
        ended = Message(ended.whole, jnp.where(position < row.length, ended.rest, 0))
        window = jax.tree.map(lambda new, old: jnp.vstack([new, old[:-1]]), ended, window)
        return window, Messages(begun, ended, logits)

    zeros = jnp.zeros((longest, tags), row.given.dtype)
    steps = jnp.arange(time), row.given
    found = _sweeps.scan(step, Message(zeros, zeros), steps, reverse=True)[1]
    return found._replace(ended=Message(*(jnp.pad(part, ((0, 1), (0, 0))) for part in found.ended)))


def _guarded(
    function: Callable[[Row, Messages], T], row: Row, reduce: Callable[[Array], Array] = _logsumexp
) -> T:
    """``function(row, messages)``, on the levelled row if a message may have lost digits."""

    def levelled() -> T:
        scores, transitions, levels = level(row.given, row.scores_at, row.transitions, row.length)
        flat = Row(scores, row.largest, transitions, row.length, levels)
        return function(flat, _messages(flat, reduce))

    messages = _messages(row, reduce)
    if not len(row.given):
        return function(row, messages)
    is_rounded = any_of(is_large(messages.begun.whole) | is_large(messages.ended.whole[:-1]))
    # One branch serves the whole batch. A select between them would keep two results in memory.
    return control.cond(control.anywhere(is_rounded), levelled, lambda: function(row, messages))


def _tag_logits(row: Row, position: Array, begun: Message, ended: Message) -> Array:
    """Column ``i`` has the logits of the tag that begins at `position`, after tag ``i``."""
    return begun.at(jnp.s_[:, None]).plus(row.incoming(position), ended.whole)


def _steps(messages: Messages) -> tuple[Array, Message, Message, Array]:
    begun, ended, logits = messages
    return jnp.arange(len(logits)), begun, ended.at(jnp.s_[:-1]), logits


class Posterior(NamedTuple):
    """Probabilities of segments.

    Attributes:
        stopping: The probability that a segment of each tag stops just before each position.
        pairs: The expected number of each transition.
    """

    marginals: Float[Array, "time longest tags"]
    stopping: Float[Array, "time tags"]
    pairs: Float[Array, "tags tags"]


def _posterior(row: Row, messages: Messages) -> Posterior:
    """Probability flows from the front. `covering[l]` is that of segments with `l` more to go.

    It forms the logits of lengths again, since keeping them would be one more copy of the scores.
    """
    longest = row.given.shape[1]

    @jax.checkpoint
    def step(carry: tuple, here: tuple) -> tuple[tuple, tuple[Array, Array]]:
        (covering, counts, window), (position, begun, given, farthest) = carry, here
        ended = window.at(0)
        window = jax.tree.map(lambda old, new: jnp.vstack([old[1:], new]), window, farthest)
        logits = window.plus(row.scores_at(position, given), begun.whole)
        stopping = covering[0]
        pairs = jnp.exp(ended.share(_tag_logits(row, position, begun, ended))) * stopping
        # On a CPU the select keeps the sum out of the next kernel, and flat counts vectorise.
        starting = jnp.where(begun.rest > -jnp.inf, pairs.sum(1), 0)
        marginals = jnp.exp(begun.share(logits)) * starting
        covering = jnp.pad(covering[1:], ((0, 1), (0, 0))) + marginals
        # One segment covers each position. Dividing keeps rounding from building up.
        total = covering.sum()
        counts = accumulate(counts, jnp.where(position > 0, pairs, 0).ravel())
        return (covering / jnp.where(total > 0, total, 1), counts, window), (marginals, stopping)

    # An imagined segment stops before the first position.
    covering = jnp.zeros(row.given.shape[1:], row.given.dtype).at[0, 0].set(1)
    ended = Message(*(jnp.pad(part, ((0, longest - 1), (0, 0))) for part in messages.ended))
    start = covering, (jnp.zeros_like(row.transitions).ravel(),) * 2, ended.at(jnp.s_[:longest])
    steps = jnp.arange(len(row.given)), messages.begun, row.given, ended.at(jnp.s_[longest:])
    (_, (counts, _), _), (marginals, stopping) = _sweeps.scan(step, start, steps)
    return Posterior(marginals, stopping, counts.reshape(row.transitions.shape).T)


def marginals(row: Row) -> Float[Array, "time longest tags"]:
    return _guarded(lambda *given: _posterior(*given).marginals, row)


def log_partition(row: Row) -> Float[Array, ""]:
    return _log_total(row, None)


def log_prob(row: Row, path: Path) -> Float[Array, ""]:
    return _log_total(row, path)


@jax.custom_jvp
def _log_total(row: Row, path: Path | None) -> Array:
    """``log Z`` or, given a path, its log-probability."""
    return _guarded(partial(_value, path=path), row)


@_log_total.defjvp
@control.default_promotion
def _log_total_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The derivative of log Z in any score is that score's expected count.
    (row, path), (tangent, _) = primals, tangents
    d_scores = jnp.where(row.is_used, tangent.given, 0)
    value, found = _guarded(lambda r, m: (_value(r, m, path), _posterior(r, m)), row)
    change = jnp.sum(d_scores * found.marginals) + jnp.sum(tangent.transitions * found.pairs)
    if path is None:
        return value, change
    moved = row._replace(transitions=tangent.transitions)
    return value, _path_total(moved, tangent.given, path) - change


def _value(row: Row, messages: Messages, path: Path | None) -> Array:
    if path is not None:
        return _log_prob(row, messages, path)
    total = messages.ended.whole[0, 0] + messages.ended.rest[0, 0]
    return total if row.levels is None else total + row.levels.total


def _path_scores(row: Row, scores: Array, path: Path) -> tuple[Array, Array]:
    """The scores of the transition and the segment at each position where one begins."""
    position, tags = jnp.arange(len(path.tags)), path.tags
    transitions = row.joining(position, jnp.roll(tags, 1), tags)
    return transitions, scores[position, path.sizes - 1, tags]


def score(row: Row, path: Path) -> Float[Array, ""]:
    return _path_total(row, row.scores, path)


def _path_total(row: Row, scores: Array, path: Path) -> Float[Array, ""]:
    return jnp.where(path.sizes > 0, jnp.add(*_path_scores(row, scores, path)), 0).sum()


def _log_prob(row: Row, messages: Messages, path: Path) -> Float[Array, ""]:
    """The sum of each tag's and length's conditional log-probability, so no large totals meet."""
    begun, ended, _ = messages
    position, tags = jnp.arange(len(path.tags)), path.tags
    before, inside = ended.at((position, jnp.roll(tags, 1))), begun.at((position, tags))
    after = ended.at((position + path.sizes, tags))
    transitions, scores = _path_scores(row, row.scores, path)
    terms = before.share(inside.plus(transitions, before.whole))
    terms += inside.share(after.plus(scores, inside.whole))
    return jnp.where(path.sizes > 0, terms, 0).sum()


def entropy(row: Row) -> Float[Array, ""]:
    return _guarded(_entropy, row)


def _entropy(row: Row, messages: Messages) -> Float[Array, ""]:
    """By the chain rule: the expected entropy of each choice of a tag and of a length."""
    found = _posterior(row, messages)

    @jax.checkpoint
    def term(given: tuple) -> Array:
        (position, begun, ended, logits), stopping, starting = given
        of_tag = _surprise(log_softmax(_tag_logits(row, position, begun, ended)))
        return (of_tag * stopping).sum() + (_surprise(log_softmax(logits)) * starting).sum()

    steps = _steps(messages), found.stopping, found.marginals.sum(1)
    width = row.transitions.size + math.prod(row.given.shape[1:])
    return _sweeps.map_steps(term, steps, width).sum()


def best_path(row: Row) -> Path:
    """Viterbi's algorithm."""
    walk = partial(_walk, count=1, choose=lambda _, logits: lax.argmax(logits, 1, jnp.int32))
    paths = _guarded(walk, lax.stop_gradient(row), partial(jnp.max, axis=0))
    return Path(paths.tags[0], paths.sizes[0])


def random_paths(key: PRNGKeyArray, row: Row, count: int) -> Path:
    """`count` draws. A choice's key depends on its position alone, so padding changes none."""

    def draw(index: Array, logits: Array) -> Array:
        # Noise added to large logits would be rounded.
        logits = logits - finite_max(logits)
        return jax.random.categorical(jax.random.fold_in(key, index), logits).astype(jnp.int32)

    return _guarded(partial(_walk, count=count, choose=draw), lax.stop_gradient(row))


def _walk(
    row: Row, messages: Messages, count: int, choose: Callable[[Array, Array], Array]
) -> Path:
    """`count` paths, by ``choose(index, logits)`` of a tag and a length wherever a segment stops.

    Tags are -1 past the end, and throughout if no path is legal.
    """

    def step(carry: tuple[Array, Array], here: tuple) -> tuple[tuple[Array, Array], Path]:
        (tags, to_go), (position, begun, ended, logits) = carry, here
        transitions = row.incoming(position).T[tags]
        new_tags = choose(2 * position, begun.plus(transitions, ended.whole[tags, None]))
        sizes = jnp.where(to_go == 0, choose(2 * position + 1, logits.T[new_tags]) + 1, 0)
        tags = jnp.where(to_go == 0, new_tags, tags)
        return (tags, to_go + sizes - 1), Path(tags, sizes)

    tags, sizes = _sweeps.scan(step, (jnp.zeros(count, jnp.int32),) * 2, _steps(messages))[1]
    is_used = (jnp.arange(len(tags)) < row.length) & (messages.ended.rest[0, 0] > -jnp.inf)
    return Path(jnp.where(is_used, tags.T, -1), jnp.where(is_used, sizes.T, 0))
