"""The demo, ``python -m jlogit``: each part of the library on real data, scored on unseen rows."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

import jlogit
from jlogit import bayes, crf, datasets, online

_BUCKETS = 1 << 16
# The character n-grams that score a position, as (first, last) offsets from it.
_SPANS = (
    (0, 0),
    (-1, 0),
    (0, 1),
    (-2, -1),
    (-2, 0),
    (-1, 1),
    (0, 2),
    (-3, -1),
    (-2, 1),
    (0, 3),
    (-4, -1),
)


def _split(count: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.default_rng(0).permutation(count)
    return order[count // 4 :], order[: count // 4]


def _report(measure: str, value: float | Array, baseline: float | Array, name: str) -> None:
    print(f"  {measure:<22}{float(value):6.3f}    baseline {float(baseline):.3f} ({name})")


def _regression(data: datasets.Table, num_classes: int | None) -> None:
    train, test = _split(len(data.y))
    model = jlogit.fit(data.x[train], data.y[train], num_classes=num_classes, l2=1.0).model
    x, y = data.x[test], data.y[test]
    shares = np.bincount(data.y[train]) / len(train)
    accuracy = np.mean(np.asarray(jlogit.predict(model, x)) == y)
    loss = -np.mean(np.asarray(jlogit.log_likelihood(model, x, y)))
    _report("held-out accuracy", float(accuracy), np.mean(y == shares.argmax()), "commonest class")
    _report("held-out log loss", float(loss), -np.log(shares[y]).mean(), "class frequencies")


def _ngram_buckets(tokens: np.ndarray) -> np.ndarray:
    padded = np.pad(tokens, ((0, 0), (4, 4))).astype(np.int64)
    buckets = []
    for index, (first, last) in enumerate(_SPANS):
        code = np.full(tokens.shape, index + 1)
        for shift in range(first + 4, last + 5):
            code = code * 1_000_003 % (2**31 - 1) + padded[:, shift : shift + tokens.shape[1]]
        buckets.append(code % _BUCKETS)
    return np.stack(buckets, -1).astype(np.int32)


def _word_start_f1(predicted: np.ndarray, actual: np.ndarray) -> float:
    return 2 * (predicted & actual).sum() / (predicted.sum() + actual.sum())


def _tagging() -> None:
    data = datasets.word_boundaries()
    buckets, (train, test) = _ngram_buckets(data.tokens), _split(len(data.tokens))
    outside, begin, inside = (data.tag_names.index(name) for name in "OBI")

    def chain(params: dict[str, Array], buckets: np.ndarray, mask: np.ndarray) -> crf.Chain:
        return crf.Chain(
            params["ngrams"][buckets].sum(-2),
            params["transitions"].at[outside, inside].set(-jnp.inf),
            start=jnp.zeros(3).at[inside].set(-jnp.inf),
            mask=mask,
        )

    optimiser = optax.adam(0.05)

    @jax.jit
    def step(params: optax.Params, state: optax.OptState, batch: tuple) -> tuple:
        buckets, mask, tags = batch
        gradient = jax.grad(lambda p: -crf.log_prob(chain(p, buckets, mask), tags).mean())(params)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(params, updates), state

    params = {"ngrams": jnp.zeros((_BUCKETS, 3)), "transitions": jnp.zeros((3, 3))}
    state = optimiser.init(params)
    for rows in np.random.default_rng(0).choice(train, (400, 64)):
        params, state = step(params, state, (buckets[rows], data.mask[rows], data.tags[rows]))

    decoded = np.asarray(crf.viterbi(chain(params, buckets[test], data.mask[test]))[0])
    actual, is_letter = data.tags[test] == begin, data.tags[test] != outside
    after_other = is_letter & ~np.pad(is_letter, ((0, 0), (1, 0)))[:, :-1]
    scores = _word_start_f1(decoded == begin, actual), _word_start_f1(after_other, actual)
    _report("held-out word-start F1", *scores, "split only at punctuation")
    row = int(data.mask[test].sum(1).argsort()[len(test) // 2])
    text = [chr(code) for code in data.tokens[test[row]] if code]
    spaced = [" " * int(tag == begin) + c for c, tag in zip(text, decoded[row], strict=False)]
    print(f"  {''.join(text)}\n  {''.join(spaced).strip()}")


def _stream() -> None:
    data = datasets.breast_cancer()
    order = np.random.default_rng(0).permutation(len(data.y))
    x, y = data.x[order], data.y[order]
    learner = online.svi()
    state = learner.init(jax.random.key(0), bayes.normal_prior(x.shape[1]))
    state, info = online.run(learner, state, x, y, batch_size=32)
    rate = (np.cumsum(y) - y + 1) / (np.arange(len(y)) + 2)
    baseline = -np.log(np.where(y, rate, 1 - rate)).mean()
    _report("next-row log loss", np.asarray(info.log_loss).mean(), baseline, "running frequency")
    posterior = learner.posterior(state)
    mean, sd = np.asarray(posterior.mean.coef), np.asarray(posterior.std.coef)
    j = np.argmax(np.abs(mean) / sd)
    print(f"  clearest effect: {data.feature_names[j]}, {mean[j]:.3f} +- {sd[j]:.3f}")


def _main() -> None:
    argparse.ArgumentParser(prog="python -m jlogit", description=__doc__).parse_args()
    device = jax.devices()[0]
    print(f"jlogit {jlogit.__version__}, JAX {jax.__version__}, device: {device.device_kind}")
    parts = {
        "Logistic regression: breast cancer": lambda: _regression(datasets.breast_cancer(), None),
        "Softmax regression: digits": lambda: _regression(datasets.digits(), 10),
        "CRF with BIO constraints: restoring the spaces in Python's documentation": _tagging,
        "Sequential Bayesian regression: breast cancer as a stream": _stream,
    }
    for title, part in parts.items():
        print(f"\n{title}", flush=True)
        started = time.perf_counter()
        part()
        print(f"  {time.perf_counter() - started:.1f} s, compilation included")


if __name__ == "__main__":
    _main()
