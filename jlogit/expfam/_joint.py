"""A member of a family, and a joint distribution of rows and classes."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlogit import likelihoods
from jlogit._core import backend, control, dispatch
from jlogit._core.records import annotation, record, static
from jlogit.expfam import _precision, _rows
from jlogit.expfam._family import Family, Params

# The KL divergence from a member to its rounding that float32 may cause. A row five standard
# deviations out then has its log-density moved by 1e-4.
_MOST_DIVERGENCE = 2e-10


@record
class Member:
    """One distribution over rows, from `member` or `Joint.member`.

    Attributes:
        family: Its family.
        params: Its parameters, in the form that the family computes best with.
        num_columns: The length of a row. Static.
        feature_names: Those of the joint that it came from.
        needs_float64: As in `Joint`.
    """

    family: Family
    params: Params
    num_columns: int = static()
    feature_names: tuple[str, ...] | None = annotation(default=None)
    needs_float64: bool = static(False, kw_only=True)

    @property
    def natural(self) -> Float[Array, " statistics"]:
        """The natural parameters."""
        return _derived(self, "_natural")

    @property
    def mean_statistic(self) -> Float[Array, " statistics"]:
        """The mean parameters."""
        return _derived(self, "_mean_statistic")

    @property
    def mean(self) -> Float[Array, " columns"]:
        """The expected row."""
        return _derived(self, "_mean")

    def to_numpyro(self) -> Any:
        """The same distribution in NumPyro, with the usual names for its parameters."""
        from numpyro import distributions

        return self.family._numpyro(distributions, self.params)


@record
class Joint:
    """``p(x, y) = priors[y] p(x | y)``, with every ``p(x | y)`` in one family.

    Attributes:
        family: That family.
        params: The members' parameters, stacked along a first axis of classes.
        log_weights: The logarithms of the class priors, up to a shift.
        num_columns: The length of a row. Static.
        num_classes: None for two classes with binary labels and results. Static.
        feature_names: The columns of the frame that was fitted, as in `jlogit.Logistic`.
        needs_float64: Static. If true, float32 cannot hold the joint, so its arrays are NumPy's, in
            float64. Tracing it needs ``jax_enable_x64``.
    """

    family: Family
    params: Params
    log_weights: Float[Array, " classes"]
    num_columns: int = static()
    num_classes: int | None = static()
    feature_names: tuple[str, ...] | None = annotation(default=None)
    needs_float64: bool = static(False, kw_only=True)

    @property
    def priors(self) -> Float[Array, " classes"]:
        return _softmax(self.log_weights)

    @property
    def natural(self) -> Float[Array, "classes statistics"]:
        """Each class's natural parameters."""
        return _derived(self, "_natural")

    @property
    def means(self) -> Float[Array, "classes columns"]:
        """Each class's expected row."""
        return _derived(self, "_mean")

    def member(self, label: int) -> Member:
        """The distribution of the rows of one class."""
        last = class_count(self.num_classes) - 1
        if not 0 <= operator.index(label) <= last:
            raise ValueError(f"there is no class {label}; the classes are 0 to {last}.")
        is_host = isinstance(self.log_weights, np.ndarray)
        pick = partial(jax.tree.map, operator.itemgetter(label))
        params = pick(self.params) if is_host else _member_of(self.params, int(label))
        known: Any = {"feature_names": self.feature_names, "needs_float64": self.needs_float64}
        return Member(self.family, params, self.num_columns, **known)


_softmax = dispatch.light(lambda scores: backend.softmax(scores.T).T)
_member_of = control.jit(_rows.member_of)


@_precision.precise("model")
def _derived(model: Member | Joint, method: str) -> Array:
    values = _derive(model.family._padded(), model.params, method, stacked=isinstance(model, Joint))
    return _precision.kept(values, model.needs_float64)


@partial(control.jit, static_argnames=("method", "stacked"))
def _derive(family: Family, params: Params, method: str, *, stacked: bool) -> Array:
    function = getattr(family, method)
    return (jax.vmap(function) if stacked else function)(params)


def class_count(num_classes: int | None) -> int:
    return 2 if num_classes is None else num_classes


def labelling(num_classes: int | None) -> likelihoods.Likelihood:
    """The likelihood whose labels and results a joint has. A joint may have just one class."""
    return likelihoods.Bernoulli() if num_classes is None else likelihoods.Categorical(num_classes)


@control.jit
def as_joint(member: Member) -> Joint:
    """A member as a joint of one class, so that one code path serves both."""
    stack = _rows.stack_of_one(member.params)
    weight = jnp.zeros(1, jax.tree.leaves(stack)[0].dtype)
    return Joint(member.family, stack, weight, member.num_columns, 1)


def is_blurred(model: Joint | Member, emphasis: Any = 1.0) -> bool:
    """Whether float32 cannot hold a float64 model. It needs JAX's 64-bit types.

    Args:
        emphasis: The family's, for the rows that were fitted.
    """
    joint = as_joint(model) if isinstance(model, Member) else model
    if not joint.family._has_divergence:
        return False
    divergences = np.asarray(_divergences(joint, _precision.rounded(joint)))
    return not (np.abs(divergences) * np.asarray(emphasis) <= _MOST_DIVERGENCE).all()


@control.jit
def _divergences(joint: Joint, other: Joint) -> Float[Array, " classes"]:
    return jax.vmap(lambda p, q: joint.family._kl(p, other.family, q))(joint.params, other.params)
