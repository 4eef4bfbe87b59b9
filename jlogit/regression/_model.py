"""The logistic model."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jlogit import links
from jlogit._core.records import record, static

_FROM_COEF: Any = -1


@record
class Logistic:
    """A binary or softmax model whose scores are ``x @ coef + intercept``.

    Attributes:
        coef: Shape ``(features,)`` for a binary model, ``(features, classes)`` for softmax.
        intercept: Shape ``()`` or ``(classes,)``.
        link: Turns a binary model's score into a probability. Static.
        num_classes: None for a binary model. Static, so a stack of models from `vmap` keeps its
            kind. If left out, it is read once from `coef`.

    Examples:
        >>> Logistic(np.zeros((4, 3)), np.zeros(3)).num_classes
        3
    """

    coef: Float[Array, " features *classes"]
    intercept: Float[Array, " *classes"]
    link: links.Link = static(links.logit, kw_only=True)
    num_classes: int | None = static(_FROM_COEF, kw_only=True)

    def __post_init__(self) -> None:
        if self.num_classes == _FROM_COEF:
            shape = np.shape(self.coef)
            object.__setattr__(self, "num_classes", shape[1] if len(shape) == 2 else None)


def class_shape(num_classes: int | None) -> tuple[int, ...]:
    """The shape of one row's scores."""
    return () if num_classes is None else (num_classes,)
