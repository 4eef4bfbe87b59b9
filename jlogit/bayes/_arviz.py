"""Any posterior as ArviZ's inference data."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jlogit import _data
from jlogit._core import checks, control
from jlogit._core.arrays import ArrayLike, float_dtype
from jlogit._core.extras import require
from jlogit._data import Rows, frames
from jlogit._gaussian import Belief, belief
from jlogit._matrix import MatrixLike, Sparse
from jlogit.bayes import _draws, _hierarchy, _rows
from jlogit.bayes._draws import Chains, Draws
from jlogit.bayes._predict import sample
from jlogit.bayes._svi import Approximation
from jlogit.regression import scores

# A Gaussian's independent draws are laid out as chains, which ArviZ's diagnostics expect.
_NUM_CHAINS = 4
_DRAWS_AT_ONCE = 64


def to_arviz(
    result: Chains | Draws | Approximation | Belief,
    *,
    x: MatrixLike | None = None,
    y: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    key: Array | None = None,
    num_samples: int = 1000,
    feature_names: list[str] | None = None,
) -> Any:
    """A posterior's draws, and any sampler's statistics, as ArviZ's inference data.

    With the rows it also holds ``"y"`` as observed data, as each row's log-likelihood under each
    draw and, if labels are classes, as posterior predictive draws. `arviz.loo`, `arviz.compare` and
    posterior predictive plots need those.

    Args:
        result: What `nuts`, `hierarchical`, `svi` or `laplace` returned, or a posterior itself.
        x: The rows that were fitted. Without `y` they give only predictive draws.
        y: Their labels.
        sample_weight: Multiplies each row's log-likelihood. Rows of weight 0 are left out.
        offset: As in the fit.
        groups: As in the fit, for a posterior with groups.
        key: For a Gaussian's draws and the predictive ones. The default is a fixed key.
        num_samples: A Gaussian gets four chains of this many independent draws.
        feature_names: The coordinates of the features, if not the posterior's own.
    """
    posterior = result.posterior if isinstance(result, Chains | Approximation) else result
    if not isinstance(posterior, Belief | Draws):
        raise ValueError(
            f"result is a {type(result).__name__}; pass what bayes.nuts, hierarchical, svi or "
            "laplace returned, or a posterior."
        )
    key = jax.random.key(0) if key is None else key
    checks.key(key)
    keys, shape = jax.random.split(key), (_NUM_CHAINS, checks.count("num_samples", num_samples))
    is_gaussian = isinstance(posterior, Belief)
    draws = Draws(sample(keys[0], posterior, shape)) if is_gaussian else posterior
    variables, coords = _variables(_draws.checked("result", draws), feature_names)
    data: dict[str, Any] = {"posterior": {name: values for name, (values, _) in variables.items()}}
    dims = {name: dims for name, (_, dims) in variables.items()}
    if isinstance(result, Chains):
        stats = {"diverging": result.diverging, "energy": result.energy}
        data["sample_stats"] = stats | {"n_steps": result.num_steps}
    if x is not None:
        frames.agreed(frames.known_by(posterior), x, "the posterior")
        with belief.precision_scope(posterior if draws.models.needs_float64 else None):
            by_row, coords["row"] = _by_row(keys[1], draws, x, y, sample_weight, offset, groups)
        data, dims = data | by_row, dims | {"y": ["row"]}
    elif any(part is not None for part in (y, sample_weight, offset, groups)):
        raise ValueError("x is None, but y, sample_weight, offset or groups is given; pass x too.")
    arviz, data = require("arviz", "arviz"), jax.device_get(data)
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**data, coords=coords, dims=dims)
    return arviz.from_dict(data, coords=coords, dims=dims)


def _variables(draws: Draws, names: list[str] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each variable's draws with the names of their axes, and those axes' coordinates."""
    width = draws.models.coef.shape[2]
    features = list(draws.models.feature_names or range(width) if names is None else names)
    if len(features) != width:
        raise ValueError(f"feature_names has {len(features)} names for {width} features.")
    classes = ["class"] * len(draws.models.likelihood.coef_shape)
    variables = {
        "coef": (draws.models.coef, ["feature", *classes]),
        "intercept": (draws.models.intercept, classes),
        "thresholds": (draws.models.thresholds, ["threshold"]),
        "coef_scale": (draws.coef_scale, ["feature"]),
    }
    coords: dict[str, Any] = {"feature": features}
    for k, factor in enumerate(_draws.factors(draws)):
        end = "" if _draws.num_listed(draws) is None else f"_{k}"
        variables[f"group_effects{end}"] = factor.effects, [f"group{end}", f"effect{end}", *classes]
        variables[f"group_scale{end}"] = factor.scale, [f"effect{end}"]
        coords[f"effect{end}"] = ["intercept", *(str(features[j]) for j in factor.slopes)]
    # ArviZ cannot diagnose what was never sampled, such as an intercept fixed at zero.
    kept = {name: pair for name, pair in variables.items() if np.any(np.asarray(pair[0]))}
    return kept, coords


def _by_row(
    key: Array, draws: Draws, x: Any, y: Any, weight: Any, offset: Any, groups: Any
) -> tuple[dict[str, Any], np.ndarray]:
    """ArviZ's groups that have an entry for each row, and the positions of the rows in them."""
    likelihood, dtype = draws.models.likelihood, float_dtype(draws.models.coef)
    x = _data.matrix(x, weight)
    _draws.checked("the posterior", draws, x.shape[1])
    rows = _data.read(likelihood, x, y, weight, offset, has_labels=y is not None)
    rows.raise_cause(likelihood, dtype)
    count, shape = x.shape[0], draws.models.coef.shape[:2]
    if count * np.prod(shape) > _rows.MAX_TABLE:
        raise ValueError(
            f"{count:,} rows by {np.prod(shape):,} draws are past the limit of "
            f"{_rows.MAX_TABLE:,} numbers; pass fewer rows or draws."
        )
    is_kept = np.ones(count, bool) if rows.weight is None else np.asarray(rows.weight) != 0
    if (groups is None) != (draws.group_effects is None):
        raise ValueError("groups must be given for a posterior with groups, and for no other.")
    if draws.group_effects is not None:
        groups = _hierarchy.group_indices(groups, (count,), _draws.num_listed(draws))
        groups = np.where(is_kept[:, None], groups, 0)
        _hierarchy.check_groups(groups, [own.effects.shape[2] for own in _draws.factors(draws)])
    if not isinstance(x, Sparse):
        rows = dataclasses.replace(rows, x=np.asarray(rows.x, dtype))
    found = _pointwise(key, _draws.pooled(draws), rows, groups)
    data = {name: np.asarray(v).reshape(*shape, count)[..., is_kept] for name, v in found.items()}
    if y is not None:
        # Labels are coded as the predictive draws are, so that plots can compare them.
        coded = np.asarray(likelihood.encode(rows.y, dtype, rows.weight))[is_kept]
        is_class = likelihood.num_outcomes is not None and (coded % 1 == 0).all()
        data["observed_data"] = coded.astype(np.int32) if is_class else coded
    return {name: {"y": values} for name, values in data.items()}, np.flatnonzero(is_kept)


@control.jit
def _pointwise(key: Array, draws: Draws, rows: Rows, groups: Any) -> dict[str, Array]:
    from jlogit._numpyro.distributions import Labels

    likelihood, dtype = draws.models.likelihood, draws.models.coef.dtype

    def of_draw(drawn: tuple[Array, Draws]) -> dict[str, Array]:
        key, draw = drawn
        total = scores(draw.models, rows.x, offset=rows.offset)
        for k, factor in enumerate(_draws.factors(draw)):
            columns = _hierarchy.varying_columns(rows.x, factor.slopes, dtype)
            total += _hierarchy.group_scores(factor.effects, columns, groups[:, k])
        thresholds = draw.models.thresholds
        labels = Labels(total, likelihood, thresholds=thresholds, sample_weight=rows.weight)
        found = {} if rows.y is None else {"log_likelihood": labels.log_prob(rows.y)}
        if likelihood.num_outcomes is not None:
            found["posterior_predictive"] = labels.sample(key)
        return found

    keys = jax.random.split(key, len(draws.models.coef))
    return control.map_over(of_draw, (keys, draws), batch_size=_DRAWS_AT_ONCE)
