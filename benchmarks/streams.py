"""Sequential SVI on the phishing stream: its speed, and its distance from exact Bayes."""

from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import data, harness, references
from benchmarks.harness import Row
from jlogit import bayes, online


def sequential_svi(**options: Any) -> list[Row]:
    x, y = data.phishing()
    learner = online.svi(**options)
    start = learner.init(jax.random.key(0), bayes.normal_prior(x.shape[1]))
    run = partial(online.run, learner, batch_size=32)
    cold, (state, info) = harness.first_call(lambda: run(start, x, y))
    exact_loss, mean, sd = references.exact_bayes(x, y)
    excess = float(info.log_loss.sum()) - exact_loss
    distance = np.abs((np.asarray(learner.posterior(state).loc) - mean) / sd).max()
    (row,) = harness.compare(
        f"online.svi({', '.join(f'{k}={v}' for k, v in options.items())}), phishing, batches of 32",
        lambda: run(start, x, y),
        [],
        cold_seconds=cold,
        memory=harness.temporary_bytes(run, start, x, y),
        accuracy=f"{excess:+.2f} nats, mean within {distance:.2f} sd",
    )
    row.work += f": {-(-len(y) // 32) / row.seconds:,.0f} updates/s"
    return [row]


CASES = [sequential_svi, partial(sequential_svi, window=0)]
