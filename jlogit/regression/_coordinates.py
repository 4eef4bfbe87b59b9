"""The map between a model on the raw columns and a solver's parameters on the standardised ones."""

from jaxtyping import Array

from jlogit._core.backend import xp
from jlogit._core.records import record, static
from jlogit._matrix import split_product
from jlogit.likelihoods import Likelihood
from jlogit.regression._model import Logistic


@record
class Coordinates:
    """The parameters' columns are those that all rows share, the features, and the intercept."""

    origin: Array
    centre: Array
    scale: Array
    likelihood: Likelihood = static()
    fit_intercept: bool = static()

    def features(self, params: Array) -> Array:
        return params[..., self.likelihood.num_shared :][..., : len(self.scale)]

    def to_model(self, params: Array) -> Logistic:
        likelihood, coef = self.likelihood, (self.features(params) / self.scale).T
        constants = xp.zeros(likelihood.score_shape, params.dtype)
        if self.fit_intercept:
            leading, rest = self._score_at_centre(coef)
            constants = (params[..., -1] - rest) - leading
            if likelihood.has_thresholds:
                constants = xp.append(params[: likelihood.num_shared], constants)
            if likelihood.ignores_shift:
                # Under L1 the coefficients need not sum to zero, and nor would this.
                constants = constants - constants.mean()
        return Logistic(coef, *likelihood.from_constants(constants), likelihood=likelihood)

    def to_params(self, model: Logistic) -> Array:
        coef = model.coef.astype(self.scale.dtype)
        leading, rest = map(self.likelihood.lift, self._score_at_centre(coef))
        constants = self.likelihood.constants(model.intercept, model.thresholds)
        return self.stack(coef.T * self.scale, (constants + leading) + rest)

    def stack(self, per_feature: Array, constants: Array | float = 0.0) -> Array:
        """Values for the features and for a row of zeros' scores, in the parameters' shape."""
        likelihood = self.likelihood
        values = xp.broadcast_to(per_feature, (*likelihood.coef_shape, len(self.scale)))
        if not self.fit_intercept:
            return values
        constants = xp.broadcast_to(xp.asarray(constants, values.dtype), likelihood.score_shape)
        shared = [constants[: likelihood.num_shared]] if likelihood.num_shared else []
        return xp.concatenate([*shared, values, likelihood.lower(constants)[..., None]], -1)

    def rounding(self, model: Logistic, resolution: float = 0.0) -> Array:
        """How far rounding each of `model`'s coefficients can shift a typical row's score."""
        distance = xp.abs(self.origin + self.centre)
        return max(xp.finfo(distance.dtype).eps, resolution) * xp.abs(model.coef.T) * distance

    def blur(self, resolution: float) -> Array:
        """How far a column's distance from zero lets rounding move its standardised entries."""
        eps = max(xp.finfo(self.scale.dtype).eps, resolution)
        return self.stack(
            (resolution * xp.abs(self.origin) + eps * xp.abs(self.centre)) / self.scale
        )

    def _score_at_centre(self, coef: Array) -> tuple[Array, Array]:
        return split_product(xp.concatenate([self.origin, self.centre]), xp.concatenate([coef] * 2))
