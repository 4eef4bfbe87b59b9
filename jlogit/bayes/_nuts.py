"""Sampling a posterior, with or without a hierarchy above the weights."""

import math
from collections.abc import Sequence

from jaxtyping import Array

from jlogit import _data
from jlogit._core import checks, status
from jlogit._core.arrays import ArrayLike, is_traced
from jlogit._data import frames
from jlogit._gaussian import Belief
from jlogit._matrix import MatrixLike
from jlogit.bayes import _hierarchy, _priors, _rows
from jlogit.bayes._draws import Chains
from jlogit.bayes._hierarchy import Hierarchy
from jlogit.bayes._priors import Prior

_MAX_NUMBERS = 10**9
# NumPyro counts a trajectory's steps in 32 bits.
_MAX_TREE_DEPTH = 30


def nuts(
    key: Array,
    prior: Prior,
    x: MatrixLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    num_chains: int = 4,
    num_warmup: int = 500,
    num_samples: int = 1000,
    target_accept: float | None = None,
    max_tree_depth: int = 10,
) -> Chains:
    """Draws from the exact posterior of `numpyro_model`, by NumPyro's no-U-turn sampler.

    It moves in coordinates whitened by a Laplace fit, so columns need no scaling.

    Args:
        key: A random key.
        prior: Any of this package's priors, or a Gaussian posterior.
        x: Shape ``(rows, features)``, dense or sparse.
        y: Bool, 0/1, -1/+1 or proportions; for softmax or ordinal, class indices.
        sample_weight: Multiplies each row's log-likelihood. A row of weight 0 is ignored.
        offset: Added to each row's scores.
        num_chains: They run side by side on one device.
        num_warmup: Draws per chain that tune the sampler and are dropped.
        num_samples: Draws kept per chain.
        target_accept: Nearer 1 means smaller steps and fewer divergences. The default is 0.85
            for a normal prior and 0.95 otherwise.
        max_tree_depth: A draw takes at most ``2**max_tree_depth`` steps.

    Raises:
        ValueError: For a bad shape or value. Under a trace a bad value gives NaN draws.

    Warns:
        ConvergenceWarning: For divergences, an R-hat above 1.01, or fewer than 100 effective
            draws per chain.
    """
    data = _rows.read(_priors.base_of(prior), x, y, sample_weight, offset)
    if target_accept is None:
        target_accept = 0.85 if isinstance(prior, Belief) else 0.95
    sizes = num_chains, num_warmup, num_samples, max_tree_depth
    return _sample(key, _hierarchy.fixed(prior), *data, None, target_accept, sizes)


def hierarchical(
    key: Array,
    x: MatrixLike,
    y: ArrayLike,
    groups: ArrayLike | Sequence[ArrayLike] | None = None,
    *,
    num_groups: int | Sequence[int] | None = None,
    prior: Prior | None = None,
    slopes: Sequence[int] | Sequence[Sequence[int]] = (),
    group_scale: ArrayLike = 1.0,
    learn_scale: str | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    num_chains: int = 4,
    num_warmup: int = 1000,
    num_samples: int = 1000,
    target_accept: float = 0.95,
    max_tree_depth: int = 10,
) -> Chains:
    """`nuts` for a model whose weights vary by group, or whose prior's scale is learned.

    Each group adds its own normal effects to the intercept and to the coefficients in `slopes`.
    Effects are independent and non-centred. Every learned scale has a half-Student-t prior with
    three degrees of freedom.

    Args:
        key: A random key.
        x: Shape ``(rows, features)``, dense or sparse.
        y: As in `nuts`. For binomial counts, give proportions and the trials as `sample_weight`.
        groups: Each row's group, from 0 to ``num_groups - 1``. None leaves only `learn_scale`.
        num_groups: The number of groups. Some may have no rows. For several factors, nested or
            crossed, list their numbers. `groups` is then a list of arrays or a table ``(rows,
            factors)``, `slopes` and `group_scale` have an entry for each factor or one for all, and
            the posterior's group fields are tuples.
        prior: On the weights that groups share. It also sets the link and the classes. The
            default is normal with standard deviation 5, on the coefficients and on the intercept
            of the centred columns. The columns in `slopes` are then centred for the effects too.
            The draws are always for the columns as given.
        slopes: The columns whose coefficients vary by group.
        group_scale: The scale of the prior on an effect's standard deviation among groups: one
            number, or one for the intercept and one per slope.
        learn_scale: ``"shared"`` multiplies the scales of the coefficients in `prior` by one
            learned factor, and ``"per_feature"`` by one each.
        sample_weight: As in `nuts`.
        offset: As in `nuts`.
        num_chains: As in `nuts`.
        num_warmup: As in `nuts`.
        num_samples: As in `nuts`.
        target_accept: As in `nuts`.
        max_tree_depth: As in `nuts`.
    """
    matrix = _data.matrix(x, sample_weight)
    hierarchy, groups = _hierarchy.checked(
        prior, matrix, groups, num_groups, slopes, group_scale, learn_scale, sample_weight
    )
    base = _priors.base_of(hierarchy.prior)
    names = frames.agreed(base.feature_names, x, "the prior")
    rows, _ = _rows.read(base, matrix, y, sample_weight, offset)
    sizes = num_chains, num_warmup, num_samples, max_tree_depth
    return _sample(key, hierarchy, rows, names, groups, target_accept, sizes)


def _sample(
    key: Array,
    hierarchy: Hierarchy,
    rows: _data.Rows,
    names: frames.Names,
    groups: ArrayLike | None,
    target_accept: float,
    sizes: tuple[int, ...],
) -> Chains:
    checks.key(key)
    least = {"num_chains": 1, "num_warmup": 1, "num_samples": 4, "max_tree_depth": 1}
    options = {n: checks.count(n, size, least[n]) for n, size in zip(least, sizes, strict=True)}
    if sizes[3] > _MAX_TREE_DEPTH:
        raise ValueError(f"max_tree_depth is {sizes[3]}, past the limit of {_MAX_TREE_DEPTH}.")
    if not (is_traced(target_accept) or 0 < target_accept < 1):
        raise ValueError(f"target_accept is {target_accept}; give a number between 0 and 1.")
    base = _priors.base_of(hierarchy.prior)
    effects = sum(factor.num_effects for factor in hierarchy.factors)
    effects *= math.prod(base.likelihood.coef_shape)
    numbers = (len(base.loc) + effects) * sizes[0] * (sizes[1] + sizes[2])
    if numbers > _MAX_NUMBERS:
        raise ValueError(
            f"the chains would hold {numbers:,} numbers, past the limit of {_MAX_NUMBERS:,}; "
            "lower num_chains, num_warmup or num_samples, or fit fewer columns or groups."
        )
    # Sampling is slow, so bad values are looked for first.
    if not is_traced(rows, base):
        _rows.raise_cause(base, rows)

    # This imports NumPyro, which is slow.
    from jlogit.bayes import _sampler

    rows = _rows.on_device(rows, base.loc.dtype)
    result = _sampler.run(key, hierarchy, rows, groups, target_accept, **options)
    status.warn_unless_converged(result)
    return frames.attached(result, names)
