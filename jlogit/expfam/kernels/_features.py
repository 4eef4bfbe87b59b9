"""Feature maps whose inner products approximate a kernel."""

import abc
import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from jlogit import _data
from jlogit._core import buckets, checks, control, devices, dispatch
from jlogit._core.arrays import AnyArray, ArrayLike, float_dtype, is_traced, matmul
from jlogit._core.records import annotation, record, static
from jlogit._data import frames
from jlogit.expfam import _padding, _precision
from jlogit.expfam._inputs import shifted
from jlogit.expfam.kernels import _kernel
from jlogit.expfam.kernels._cholesky import pivoted_cholesky
from jlogit.expfam.kernels._kernel import Kernel

MAX_LANDMARKS = 10_000
# The error of random features is below 0.001 long before this many.
_MAX_FOURIER = 10**7
_TYPICAL_ROWS = 1024
# Float32 holds a landmark if it moves its features by no more than the root of this.
_MOST_BLUR = 1e-8


class FeatureMap(abc.ABC):
    """A function from rows, ``(..., inputs)``, to features, ``(..., num_features)``.

    Its output suits any call that takes `x`. A bad row raises `ValueError`, or is NaN under a
    trace. The dtype is that of the rows from which the map was made. A map made from a frame
    knows its columns, in `feature_names`, and refuses a frame with others. One that float32 cannot
    hold has `needs_float64` set, and gives NumPy arrays.
    """

    # Rows are measured from here.
    origin: Float[Array, " inputs"]
    feature_names: tuple[str, ...] | None = None
    needs_float64: bool = False

    @property
    @abc.abstractmethod
    def num_features(self) -> int: ...

    @abc.abstractmethod
    def _row(self, row: Float[Array, " inputs"]) -> Float[Array, " features"]:
        """The features of one shifted row."""

    @property
    def _entries_per_row(self) -> int:
        return len(self.origin) * self.num_features

    def _rows(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows features"]:
        return _kernel.map_rows(self._row, x, self._entries_per_row)

    def __call__(self, x: ArrayLike) -> Float[Array, "*rows features"]:
        return evaluate(self, x, None)


@record
class Similarities(FeatureMap):
    """The kernel of a row with each landmark, in which a fitted kernel model is linear."""

    kernel: Kernel
    origin: Float[Array, " inputs"]
    landmarks: Float[Array, "features inputs"]
    feature_names: tuple[str, ...] | None = annotation(default=None)
    needs_float64: bool = static(False, kw_only=True)

    @property
    def num_features(self) -> int:
        return self.landmarks.shape[-2]

    @property
    def _entries_per_row(self) -> int:
        return self.landmarks.size * self.kernel._terms

    def _row(self, row: Array) -> Array:
        return _kernel.against(self.kernel, row, self.landmarks)


@record
class Nystrom(FeatureMap):
    """`Similarities`, whitened so that inner products equal the kernel at the landmarks.

    Attributes:
        factor: The lower Cholesky factor of the Gram matrix of the landmarks used.
        used: False for a landmark that the others explain up to rounding. Its feature is zero.
    """

    kernel: Kernel
    origin: Float[Array, " inputs"]
    landmarks: Float[Array, "features inputs"]
    factor: Float[Array, "features features"]
    used: Bool[Array, " features"]
    feature_names: tuple[str, ...] | None = annotation(default=None)
    needs_float64: bool = static(False, kw_only=True)

    @property
    def num_features(self) -> int:
        return self.landmarks.shape[-2]

    def _row(self, row: Array) -> Array:
        return self._rows(row[None])[0]

    def _rows(self, x: Array) -> Array:
        similarities = _kernel.pairwise(self.kernel, x, self.landmarks) * self.used
        return solve_triangular(self.factor, similarities.T, lower=True).T


@record
class RandomFourier(FeatureMap):
    """The cosine and the sine of a row's product with each frequency."""

    origin: Float[Array, " inputs"]
    frequencies: Float[Array, "half_features inputs"]
    feature_names: tuple[str, ...] | None = annotation(default=None)

    @property
    def num_features(self) -> int:
        return 2 * self.frequencies.shape[-2]

    @property
    def _entries_per_row(self) -> int:
        return self.num_features

    def _row(self, row: Array) -> Array:
        phase = matmul(self.frequencies, row)
        return jnp.concatenate([jnp.cos(phase), jnp.sin(phase)]) / math.sqrt(len(phase))


@_precision.precise("x", tries_float32=lambda _: True)
def nystrom(
    key: Array,
    kernel: Kernel,
    x: ArrayLike,
    num_features: int,
    *,
    sample_weight: ArrayLike | None = None,
) -> Nystrom:
    """Features from landmarks drawn among the rows of `x` without replacement.

    Takes O(num_features^3) time, and then O(num_features^2) for each row mapped.

    Args:
        num_features: How many landmarks, at most 10,000. With fewer rows than that, each row is
            one, and the map is exact on them. Static.
        sample_weight: Rows are drawn in proportion to it. A row of weight 0 may hold anything.

    Examples:
        >>> features = nystrom(jax.random.key(0), _kernel.RBF(), np.eye(5), 3)
        >>> features(np.ones((2, 5))).shape
        (2, 3)
    """
    kernel, rows = _checked(key, kernel, x)
    count = min(checks.count("num_features", num_features), len(rows))
    if count > MAX_LANDMARKS:
        raise ValueError(
            f"num_features is {num_features:,}, past the limit of {MAX_LANDMARKS:,} landmarks; "
            "use fewer, or kernels.random_fourier."
        )
    weight = _data.weights(sample_weight, rows.shape[:1])
    padding = _padding.of_rows(rows, weight, kernel, key=key)
    rows, weight = padding.padded(rows), padding.weights(weight)
    features = from_rows(key, kernel, rows, count, weight)[0]
    _precision.require_of_float32(lambda: not _is_blurred(features, rows, weight))
    features = dataclasses.replace(features, feature_names=frames.names(x))
    return _precision.flagged_if(features, lambda: True)


def _is_blurred(features: Nystrom, x: AnyArray, weight: AnyArray | None) -> bool:
    """Whether float32 moves some row that counts too far, as the kernel measures it."""
    with dispatch.float64_scope(True):
        rows = shifted(x, np.asarray(features.origin, np.float64))
        blur = np.asarray(_blur(features.kernel, rows, _precision.rounded(rows)))
    return bool(((blur > _MOST_BLUR) & (weight is None or np.asarray(weight) != 0)).any())


@control.jit
def _blur(kernel: Kernel, rows: Array, others: Array) -> Float[Array, " rows"]:
    """The squared distance between two rows' exact features, over the first one's square."""
    pair = jax.vmap(kernel.pair)
    return 1 + (pair(others, others) - 2 * pair(rows, others)) / pair(rows, rows)


@_precision.precise()
def random_fourier(key: Array, kernel: Kernel, x: ArrayLike, num_features: int) -> RandomFourier:
    """Random Fourier features of a stationary kernel. They err by about ``num_features**-0.5``.

    Args:
        x: Typical rows; one is enough. They give only the width, the dtype and an origin.
        num_features: An even number, since each frequency gives a cosine and a sine. Static.
    """
    names, num_features = frames.names(x), checks.count("num_features", num_features)
    kernel, x = _checked(key, kernel, x)
    if num_features % 2:
        raise ValueError(f"num_features is {num_features}; give an even number.")
    if num_features > _MAX_FOURIER:
        raise ValueError(
            f"num_features is {num_features:,}, past the limit of {_MAX_FOURIER:,}; lower "
            "num_features."
        )
    _kernel.check_entries(num_features // 2, x.shape[1], "lower num_features")
    # A phase rounds in proportion to its size, so even rows that need no cast are centred.
    rows = x if is_traced(x) else np.asarray(x)[:: -(-len(x) // _TYPICAL_ROWS)].astype(np.float64)
    origin = _kernel.choose_origin(kernel, rows, _precision.dtype_of(x))
    checks.finite("x", x, origin.dtype)
    features = _draw_frequencies(key, kernel, origin, num_features // 2)
    if not is_traced(features) and not np.isfinite(features.frequencies).all():
        raise ValueError(
            "the kernel's frequencies overflow; rescale x and the kernel, or use kernels.nystrom."
        )
    return dataclasses.replace(features, feature_names=names)


def from_rows(
    key: Array | None, kernel: Kernel, x: AnyArray, count: int, weight: AnyArray | None
) -> tuple[Nystrom, Int[Array, " features"]]:
    """The Nyström map of `count` checked rows, and its landmarks' places among them.

    Without a key they are the first rows.
    """
    dtype = _precision.dtype_of(x)
    checks.non_negative("sample_weight", weight, dtype)
    checks.finite_rows("x", x, dtype, weight)
    if weight is not None and not is_traced(weight) and not np.asarray(weight).any():
        raise ValueError("every sample_weight is zero, so there is nothing to fit.")
    origin = _kernel.choose_origin(kernel, x, dtype, weight)
    draws = _precision.result_dtype(float_dtype())
    features, order, is_bad = _whiten(key, kernel, origin, shifted(x, origin), weight, count, draws)
    if not is_traced(features, is_bad) and is_bad:
        _kernel.check_domain(kernel, x, origin, weight)
        raise ValueError(f"the kernel is not finite and positive definite on x in {dtype}.")
    return features, order


@_precision.precise("features", "x")
def evaluate(
    features: FeatureMap, x: ArrayLike, coef: AnyArray | None, weight: AnyArray | None = None
) -> Array:
    """The features of `x`, or their product with `coef`, which never holds them all at once."""
    frames.agreed(features.feature_names, x, "the feature map")
    x, origin = _data.dense_rows(x), features.origin
    if origin.ndim != 1:
        raise ValueError("this is a stack of feature maps; use vmap.")
    if x.shape[-1] != len(origin):
        raise ValueError(f"x has {x.shape[-1]} columns but the feature map takes {len(origin)}.")
    if coef is None:
        check_size(features, x)
    padding = _padding.of_rows(x, weight, (features, coef), width=features.num_features)
    count, is_kept = features.num_features, coef is None and features.needs_float64
    if padding.sizes and isinstance(features, Similarities) and buckets.may_pad(features, coef):
        # An exact fit has as many landmarks as rows.
        size = buckets.bucket(count, padding.sizes[0])
        landmarks: Any = buckets.padded(
            features.landmarks, size, 0, np.asarray(features.landmarks)[0]
        )
        features = dataclasses.replace(features, landmarks=landmarks)
        coef = None if coef is None else buckets.padded(coef, size)
    rows = _kernel.prepared(x, origin, padding)
    held = origin.dtype if is_kept else _precision.result_dtype(origin.dtype)
    result, is_bad = _evaluate(features, rows, coef, padding.padded(weight), np.finfo(held).max)
    result = padding.trimmed(buckets.trimmed(result, count, -1) if coef is None else result)
    if not is_traced(result, is_bad, x) and is_bad:
        checks.finite("model.linear.coef", coef, result.dtype)
        _kernel.raise_undefined(x, _kernel.overflows(result, held), held, weight)
    return _precision.kept(result, is_kept)


def check_size(features: FeatureMap, x: AnyArray) -> None:
    remedy = "use fewer features, or map batches for a learner in jlogit.online"
    _kernel.check_entries(math.prod(x.shape[:-1]), features.num_features, remedy)


def _checked(key: Array, kernel: Kernel, x: ArrayLike) -> tuple[Kernel, AnyArray]:
    checks.key(key)
    x = _data.table(x)
    if len(x) == 0:
        raise ValueError(f"x has shape {x.shape}; a feature map needs at least one row.")
    return _kernel.checked_kernel(kernel, x.shape[1]), x


@partial(control.jit, static_argnames="count")
def _draw_frequencies(key: Array, kernel: Kernel, origin: Array, count: int) -> RandomFourier:
    frequencies = kernel.frequencies(key, count, len(origin), origin.dtype)
    return RandomFourier(origin, frequencies.astype(origin.dtype))


@partial(control.jit, static_argnames=("count", "draws"))
@devices.reduces_rows
def _whiten(
    key: Array | None,
    kernel: Kernel,
    origin: Array,
    x: Array,
    weight: Array | None,
    count: int,
    draws: np.dtype,
) -> tuple[Nystrom, Array, Array]:
    x = _kernel.padded_safely(kernel, x, weight)
    weight = jnp.ones(len(x)) if weight is None else jax.lax.stop_gradient(weight)
    is_valid = ((weight >= 0) & (weight < jnp.inf)).all() & (weight > 0).any()
    if key is not None:
        noise = jax.random.gumbel(key, weight.shape, draws)
        drawn = jax.lax.top_k(jnp.log(weight.astype(draws)) + noise, count)[1]
        x, weight = x[drawn], weight[drawn]
    order, used, factor = pivoted_cholesky(_kernel.pairwise(kernel, x, x), weight > 0)
    factor = jnp.where(is_valid, factor, jnp.nan)
    return Nystrom(kernel, origin, x[order], factor, used), order, jnp.isnan(factor).any()


@control.jit
@devices.maps_rows
def _evaluate(
    features: FeatureMap, x: Array, coef: Array | None, weight: Array | None, largest: Array
) -> tuple[Array, Array]:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    rows = _kernel.padded_safely(getattr(features, "kernel", None), rows, weight)
    if coef is None:
        result = features._rows(rows)
    else:
        result = _kernel.map_rows(
            lambda row: matmul(features._row(row), coef.astype(x.dtype)),
            rows,
            features._entries_per_row,
        )
    return result.reshape(x.shape[:-1] + result.shape[1:]), ~(jnp.abs(result) <= largest).all()
