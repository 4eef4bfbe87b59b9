"""The interface of an exponential family, and what follows from it."""

from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jlogit._core.arrays import is_traced, matmul
from jlogit._core.records import record, static
from jlogit.expfam import _rows
from jlogit.expfam._rows import Assignment
from jlogit.expfam._special import share

MAX_PARAMS = 2**31

# A member in the form that its family computes best with; by default its natural parameters.
Params = Any
# Takes rows to their log-density under each member, as (rows, members) plus (rows,) for all.
Scorer = Callable[[Any], tuple[Array, Array]]


@record
class Regularisation:
    smoothing: Float[Array, ""]
    shrinkage: Float[Array, ""]
    ridge: Float[Array, " columns"]
    # Whether the estimate is computed in float64 for a caller who gets float32.
    is_widened: bool = static(False)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Family:
    """The densities ``exp(statistic(x) @ natural - log_partition(natural) + log_base(x))``.

    To add a family, subclass this and write `statistic` and `log_partition`, then `to_natural`
    to fit it, `sample` to draw from it, and `log_base`, `in_support` and `in_domain` where their
    defaults are wrong. A subclass becomes a frozen dataclass and a pytree by itself. `x` has
    shape ``(..., columns)``, and `natural` is one vector. These methods check nothing.

    Examples:
        >>> class Rayleigh(Family):
        ...     def statistic(self, x): return x**2
        ...     def log_partition(self, natural): return -jnp.log(-2 * natural).sum()
        >>> Rayleigh().to_mean(jnp.array([-0.5])).tolist()
        [2.0]
    """

    def __init_subclass__(cls) -> None:
        record(cls)

    def statistic(self, x: Array) -> Float[Array, "... statistics"]:
        """The sufficient statistic."""
        raise self._missing("statistic(x)")

    def log_partition(self, natural: Array) -> Array:
        """The log of the Laplace transform of the base measure; analytic, so it may be complex."""
        raise self._missing("log_partition(natural)")

    def log_base(self, x: Array) -> Float[Array, "..."]:
        """The log-density of the base measure."""
        return jnp.zeros(x.shape[:-1], jnp.result_type(x, float))

    def in_support(self, x: Array) -> Bool[Array, "... columns"]:
        """Whether each entry is a possible value."""
        return jnp.isfinite(x)

    def in_domain(self, natural: Array) -> Bool[Array, ""]:
        """Whether the log-partition is finite at the real part of `natural`."""
        return jnp.isfinite(self.log_partition(jnp.real(natural)))

    def to_mean(self, natural: Array) -> Float[Array, " statistics"]:
        """The mean parameters: the expected statistic, which is the log-partition's gradient."""
        return jax.grad(self.log_partition)(natural)

    def to_natural(self, mean: Array) -> Float[Array, " statistics"]:
        """The inverse of `to_mean`; at an average statistic, the maximum-likelihood estimate."""
        raise self._missing("to_natural(mean)")

    def sample(self, key: Array, natural: Array) -> Array:
        """One row."""
        raise self._missing("sample(key, natural)")

    def _missing(self, method: str) -> Exception:
        return NotImplementedError(f"this call needs {type(self).__name__} to define {method}.")

    # The rest is derived from the above. The built-in families override it with forms that are
    # faster or keep more digits. `params` is one member, and `stack` has a leading axis of them.

    @property
    def _takes_sparse(self) -> bool:
        return False

    @property
    def _options(self) -> tuple[str, ...]:
        """The fields of `Regularisation` that have an effect."""
        return ()

    @property
    def _is_maximum_likelihood(self) -> bool:
        return True

    @property
    def _has_divergence(self) -> bool:
        """Whether `_kl` shows what rounding a member costs."""
        return True

    def _support(self, column: int) -> str:
        return f"{type(self).__name__} does not take this value"

    def _statistic_names(self, names: tuple[str, ...]) -> tuple[str, ...] | None:
        """From those of the columns, if the statistic has one entry for each."""
        return names if self._size(len(names)) == len(names) else None

    def _is_possible(self, x: Any) -> Bool[Array, " rows"]:
        return _rows.row_sums(x, lambda values: ~self.in_support(values)) == 0

    def _flaw(self, column: int, name: int) -> str:
        """Why a class has no estimate in this column, which is column `name` of the table."""
        return f"its average statistic lies on the edge of what {type(self).__name__} can fit."

    def _check(self, columns: int, count: int) -> None:
        """Raise if `count` members cannot have this many columns."""

    def _size(self, columns: int) -> int:
        """The length of the statistic."""
        row = jax.ShapeDtypeStruct((1, columns), np.float32)
        return jax.eval_shape(self.statistic, row).shape[-1]

    def _columns(self, size: int) -> int:
        """The number of columns whose statistic has this length, if there is one."""
        return next((d for d in range(1, size) if size % d == 0 and self._size(d) == size), size)

    def _width(self, columns: int, count: int) -> int:
        """The scratch entries that a row needs."""
        return columns + count

    def _movable(self, columns: int) -> np.ndarray:
        """The columns that may be centred on the host, before a cast would round them."""
        return np.zeros(columns, bool)

    def _origin(self, columns: int) -> Any:
        return np.zeros(columns)

    def _moved(self, shift: Array) -> "Family":
        """This family, for ``x - shift``."""
        return self

    def _padded(self) -> "Family":
        """The same family, with any rows that it holds rounded up in number."""
        return self

    def _restored(self, moments: Any, shift: Array) -> Any:
        """The moments of `x`, from those of ``x - shift``."""
        return moments

    def _summarise(self, x: Any, assignment: Assignment) -> Any:
        return _rows.totals(self.statistic(x), assignment.matrix)

    def _merge(self, a: Any, weight_a: Array, b: Any, weight_b: Array) -> Any:
        return jax.tree.map(jnp.add, a, b)

    def _estimate(
        self, moments: Any, weights: Array, options: Regularisation
    ) -> tuple["Family", Params, Bool[Array, "classes columns"]]:
        """The fitted family, a member for each class, and the columns where there is none."""
        stack = jax.vmap(self.to_natural)(share(moments, weights[:, None]))
        is_flawed = ~(jax.vmap(self.in_domain)(stack) & jnp.isfinite(stack).all(1))
        return self, stack, is_flawed[:, None] & jnp.ones(len(options.ridge), bool)

    def _emphasis(self, moments: Any, weights: Any) -> Any:
        """The factor by which rows like these magnify the `_kl` of a rounding."""
        return 1.0

    def _penalty(self, params: Params, options: Regularisation) -> tuple[Any, Any]:
        """What regularisation adds to the likelihood that `_estimate` maximises: once, per row."""
        return 0.0, 0.0

    def _natural(self, params: Params) -> Array:
        return params

    def _params(self, natural: Array) -> Params:
        return natural

    def _mean_statistic(self, params: Params) -> Array:
        return self.to_mean(self._natural(params))

    def _mean(self, params: Params) -> Array:
        raise NotImplementedError(f"{type(self).__name__} knows only the mean of its statistic.")

    def _contrast(self, stack: Params) -> tuple[Array, Array]:
        """Each member's natural parameters and minus its log-partition, up to a common shift."""
        natural = jax.vmap(self._natural)(stack)
        return natural, -jax.vmap(self.log_partition)(natural)

    def _scorer(self, stack: Params) -> Scorer:
        natural = jax.vmap(self._natural)(stack)
        partition = jax.vmap(self.log_partition)(natural)
        return lambda x: (_rows.times(self.statistic(x), natural) - partition, self.log_base(x))

    def _tilt(self, params: Params, step: Array) -> tuple[Params, Array]:
        """The member `step` away in natural parameters, and ``log E exp(statistic @ step)``."""
        natural = self._natural(params)
        gain = self.log_partition(natural + step) - self.log_partition(natural)
        return self._params(natural + step), jnp.where(self.in_domain(natural + step), gain, np.nan)

    def _linear(self, columns: int) -> np.ndarray | None:
        """Where `x`, less the origin, stands in the statistic, if it does."""
        return None

    def _is_comparable(self, other: "Family") -> bool:
        """Whether `_kl` holds between members of the two."""
        (ours, structure), (theirs, other_structure) = map(jax.tree.flatten, (self, other))
        return structure == other_structure and (
            is_traced(ours, theirs) or all(map(np.array_equal, ours, theirs))
        )

    def _kl(self, p: Params, other: "Family", q: Params) -> Array:
        mean, p, q = self._mean_statistic(p), self._natural(p), self._natural(q)
        gaps = jnp.where(mean == 0, 0, p - q)
        return matmul(mean, gaps) - (self.log_partition(p) - self.log_partition(q))

    def _draw(self, key: Array, stack: Params, labels: Int[Array, " rows"]) -> Array:
        """A row from each named member."""
        natural = jax.vmap(self._natural)(stack)[labels]
        return jax.vmap(self.sample)(jax.random.split(key, len(labels)), natural)

    def _is_lost(self, draws: Array) -> Bool[Array, "... columns"]:
        """Where a draw did not fit its dtype. A count is -1 then, even among floats."""
        return ~jnp.isfinite(draws) | ((draws == -1) & ~self.in_support(draws))

    def _draw_one(self, key: Array, natural: Array) -> Array:
        """`sample` for a family that overrides `_draw`."""
        stack = _rows.stack_of_one(self._params(natural))
        return self._draw(key, stack, jnp.zeros(1, jnp.int32))[0]

    def _numpyro(self, distributions: Any, params: Params) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no counterpart in NumPyro.")
