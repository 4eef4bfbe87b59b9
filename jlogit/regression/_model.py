"""The model of a row: coefficients, an intercept or thresholds, and a likelihood."""

import dataclasses
from typing import Any, NoReturn

import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from jlogit import likelihoods, links
from jlogit._core import checks
from jlogit._core.arrays import as_array, is_traced
from jlogit._core.records import annotation, record, static
from jlogit.likelihoods import Likelihood

_FROM_SHAPES: Any = object()


@record
class Logistic:
    """A model whose scores are ``x @ coef + intercept``.

    `link` and `num_classes` are shorthand for the likelihood, as in `fit`. If none of the three is
    given, the shapes of `coef` and `thresholds` decide.

    Attributes:
        coef: Shape ``(features,)``, or ``(features, classes)`` for softmax.
        intercept: Shape ``()`` or ``(classes,)``. It is zero in a fitted ordinal model.
        thresholds: An ordinal model's, rising: ``P(y <= k) = F(thresholds[k] - score)``.
        likelihood: Static, so a stack of models from `vmap` keeps its kind.
        needs_float64: Static. If true, float32 cannot hold the model, as on a column of timestamps,
            so its arrays are NumPy's, in float64. Tracing it needs ``jax_enable_x64``.
        feature_names: The columns of the frame that was fitted. A frame with other columns is then
            refused. Transformations such as `jit` drop the names, and `save` keeps them.

    Examples:
        >>> Logistic(np.zeros((4, 3)), np.zeros(3)).num_classes
        3
    """

    coef: Float[Array, " features *classes"]
    intercept: Float[Array, " *classes"]
    thresholds: Float[Array, " classes-1"] | None
    likelihood: Likelihood = static()
    needs_float64: bool = static(False)
    feature_names: tuple[str, ...] | None = annotation()

    def __init__(
        self,
        coef: Any,
        intercept: Any,
        thresholds: Any = None,
        *,
        likelihood: Likelihood | None = None,
        link: links.Link = links.logit,
        num_classes: int | None = _FROM_SHAPES,
        needs_float64: bool = False,
        feature_names: tuple[str, ...] | None = None,
    ) -> None:
        if needs_float64 and isinstance(coef, Tracer) and coef.dtype != np.float64:
            refuse_rounding("the model")
        if likelihood is None and thresholds is not None:
            likelihood = likelihoods.Ordinal(np.shape(thresholds)[-1] + 1, link)
        if num_classes is _FROM_SHAPES:
            shape = np.shape(coef) if likelihood is None else ()
            num_classes = shape[1] if len(shape) == 2 else None
        vars(self).update(
            coef=coef,
            intercept=intercept,
            thresholds=thresholds,
            likelihood=likelihoods.resolve(likelihood, link, num_classes),
            needs_float64=needs_float64,
            feature_names=feature_names,
        )

    @property
    def link(self) -> links.Link:
        return self.likelihood.link

    @property
    def num_classes(self) -> int | None:
        """None for a binary model."""
        return self.likelihood.num_classes


def refuse_rounding(name: str) -> NoReturn:
    raise ValueError(
        f"{name} needs float64, and JAX would round it to float32, as jit, vmap and grad do. "
        "Centre the columns and fit again, or first call "
        'jax.config.update("jax_enable_x64", True).'
    )


def checked_model(name: str, value: Any, num_features: int) -> Logistic:
    """`value` as one model of arrays that fits rows of `num_features`."""
    if not isinstance(value, Logistic):
        has_groups = hasattr(value, "fixed")
        remedy = "use predict_multilevel" if has_groups else "from a fit, pass fit.model"
        raise ValueError(f"{name} is a {type(value).__name__}, not a Logistic; {remedy}.")
    coef, intercept = as_array("coef", value.coef), as_array("intercept", value.intercept)
    if value.needs_float64 and coef.dtype != np.float64:
        refuse_rounding(name)
    likelihood, classes = value.likelihood, value.likelihood.coef_shape
    if coef.ndim != 1 + len(classes) or coef.shape[1:] != classes or intercept.shape != classes:
        raise ValueError(
            f"{name} has coef {coef.shape} and intercept {intercept.shape}, expected "
            f"{(num_features, *classes)} and {classes}; for a stack of models use vmap."
        )
    if len(coef) != num_features:
        raise ValueError(f"x has {num_features} features but {name} has {len(coef)}.")
    thresholds = None if value.thresholds is None else as_array("thresholds", value.thresholds)
    shape = likelihood.score_shape if likelihood.has_thresholds else None
    if (found := getattr(thresholds, "shape", None)) != shape:
        raise ValueError(f"{name} has thresholds of shape {found}, but {likelihood} takes {shape}.")
    return dataclasses.replace(value, coef=coef, intercept=intercept, thresholds=thresholds)


def checked_start(name: str, value: Any, num_features: int, likelihood: Likelihood) -> Logistic:
    """`checked_model` for one whose parameters must suit `likelihood`, under whatever link."""
    model = checked_model(name, value, num_features)
    own = model.likelihood
    if (own.coef_shape, own.score_shape) != (likelihood.coef_shape, likelihood.score_shape):
        raise ValueError(
            f"{name} is a model for {own}, and this one is for {likelihood}; give both the same "
            "num_classes or likelihood."
        )
    return dataclasses.replace(model, likelihood=likelihood)


def check_model_values(name: str, model: Logistic, dtype: np.dtype) -> None:
    for field in "coef", "intercept", "thresholds":
        checks.finite(f"{name}.{field}", getattr(model, field), dtype)
    check_thresholds(name, model)


def check_thresholds(name: str, model: Logistic) -> None:
    thresholds = model.thresholds
    if thresholds is not None and not is_traced(thresholds) and (np.diff(thresholds) < 0).any():
        raise ValueError(f"{name}.thresholds is {thresholds}; they must rise.")
