"""Small data sets with known answers, and a float64 Newton solver to compare with."""

import numpy as np
from scipy import special

# Two groups with one and three positives out of four.
DX = np.array([0.0, 0, 0, 0, 1, 1, 1, 1])[:, None]
DY = np.array([1, 0, 0, 0, 1, 1, 1, 0])


def gaussian(rows=1000, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3))
    return x, rng.random(rows) < special.expit(x @ [1, -1, 0.5])


def pair(fit):
    """The intercept and the first slope."""
    return [float(fit.model.intercept), float(fit.model.coef[0])]


def newton(x, y, l2=0.0, weight=1.0, offset=0.0):
    """The logit optimum as (coef, intercept), by damped Newton steps on standardised columns."""
    x = np.asarray(x, np.float64)
    mean, sd = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    z = np.column_stack([(x - mean) / sd, np.ones(len(x))])
    penalty, w = np.append(l2 / sd**2, 0), np.zeros(z.shape[1])

    def loss(w):
        s = z @ w + offset
        return np.sum(weight * (np.logaddexp(0, s) - y * s)) + penalty @ w**2 / 2

    for _ in range(200):
        p = special.expit(z @ w + offset)
        hessian = (z.T * weight * p * (1 - p)) @ z + np.diag(penalty)
        step = np.linalg.lstsq(hessian, z.T @ (weight * (y - p)) - penalty * w, rcond=1e-15)[0]
        while loss(w + step) > loss(w) * (1 + 1e-12):
            step /= 2
        w += step
        if np.abs(step).max() < 1e-10:
            break
    return w[:-1] / sd, w[-1] - mean @ (w[:-1] / sd)
