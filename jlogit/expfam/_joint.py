"""A member of a family, and a joint distribution of rows and classes."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlogit import likelihoods
from jlogit._core import control
from jlogit._core.records import annotation, record, static
from jlogit.expfam import _rows
from jlogit.expfam._family import Family, Params


@record
class Member:
    """One distribution over rows, from `member` or `Joint.member`.

    Attributes:
        family: Its family.
        params: Its parameters, in the form that the family computes best with.
        num_columns: The length of a row. Static.
        feature_names: Those of the joint that it came from.
    """

    family: Family
    params: Params
    num_columns: int = static()
    feature_names: tuple[str, ...] | None = annotation(default=None)

    @property
    def natural(self) -> Float[Array, " statistics"]:
        """The natural parameters."""
        return _derive(self.family, self.params, "_natural")

    @property
    def mean_statistic(self) -> Float[Array, " statistics"]:
        """The mean parameters."""
        return _derive(self.family, self.params, "_mean_statistic")

    @property
    def mean(self) -> Float[Array, " columns"]:
        """The expected row."""
        return _derive(self.family, self.params, "_mean")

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
    """

    family: Family
    params: Params
    log_weights: Float[Array, " classes"]
    num_columns: int = static()
    num_classes: int | None = static()
    feature_names: tuple[str, ...] | None = annotation(default=None)

    @property
    def priors(self) -> Float[Array, " classes"]:
        return _softmax(self.log_weights)

    @property
    def natural(self) -> Float[Array, "classes statistics"]:
        """Each class's natural parameters."""
        return _derive(self.family, self.params, "_natural", stacked=True)

    @property
    def means(self) -> Float[Array, "classes columns"]:
        """Each class's expected row."""
        return _derive(self.family, self.params, "_mean", stacked=True)

    def member(self, label: int) -> Member:
        """The distribution of the rows of one class."""
        last = class_count(self.num_classes) - 1
        if not 0 <= operator.index(label) <= last:
            raise ValueError(f"there is no class {label}; the classes are 0 to {last}.")
        params = _member_of(self.params, int(label))
        return Member(self.family, params, self.num_columns, feature_names=self.feature_names)


_softmax, _member_of = control.jit(jax.nn.softmax), control.jit(_rows.member_of)


@partial(control.jit, static_argnames=("method", "stacked"))
def _derive(family: Family, params: Params, method: str, *, stacked: bool = False) -> Array:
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
