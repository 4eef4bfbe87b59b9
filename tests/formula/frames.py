"""A simulated trial, and what the formula tests share."""

import numpy as np
import pandas as pd
import polars as pl


def trial(rows=300):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "dose": rng.uniform(0.5, 9, rows),
            "age": rng.integers(20, 80, rows),
            "site": rng.choice(["east", "north", "west"], rows),
            "male": rng.random(rows) < 0.5,
            "ward": rng.integers(0, 20, rows),
            "count": rng.integers(1, 5, rows),
            "time": rng.uniform(1, 3, rows),
        }
    )
    score = np.log(frame.dose) - 1.5 + (frame.site == "west") + rng.normal(0, 0.9, 20)[frame.ward]
    latent = score + rng.logistic(size=rows)
    return frame.assign(y=(latent > 0).astype(int), grade=np.digitize(latent, [-1, 1]))


def in_polars(frame):
    return pl.from_pandas(frame)


def numbers(table, columns=("estimate", "std_err")):
    return np.column_stack([table[column] for column in columns])
