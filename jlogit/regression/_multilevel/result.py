"""What a multilevel fit returns: how it ended, and its summary."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float, Int

from jlogit._core import checks
from jlogit._core.backend import on_host
from jlogit._core.records import record, static
from jlogit._core.status import Result, Status
from jlogit.regression import _notes, _sample
from jlogit.regression._model import Logistic
from jlogit.regression._multilevel.model import Multilevel
from jlogit.regression._multilevel.variances import Variances, block
from jlogit.regression._result import Fit
from jlogit.regression._summary import wald
from jlogit.regression._table import Block, Summary


@record
class MultilevelSummary(Summary):
    """A `Summary` of the shared coefficients that also prints the `variances`.

    The log-likelihood is Laplace's, and `degrees_of_freedom` counts the variances too. There are
    no marginal effects, the deviance is -2 times the log-likelihood, and the null deviance is NaN.

    Attributes:
        group_counts: Each grouping factor's name and number of levels.
    """

    variances: Variances = dataclasses.field(kw_only=True)
    group_counts: tuple[tuple[str, int], ...] = static(kw_only=True)

    __repr__ = Summary.__repr__

    def _header(self) -> list[str]:
        counts = ", ".join(f"{name} {count:,}" for name, count in self.group_counts)
        measures = f"{self.log_likelihood:.2f}   AIC: {self.aic:.2f}   BIC: {self.bic:.2f}"
        return [
            *super()._header()[:-1],
            f"Groups: {counts}",
            f"Log-likelihood (Laplace's approximation): {measures}",
        ]

    def _blocks(self) -> list[Block]:
        (fixed,) = super()._blocks()
        return [fixed, block(self.variances, len(fixed[0]) - 2)]


@record
class MultilevelFit(Result):
    """The result of `fit_multilevel`.

    Attributes:
        pooled: The fit without group effects.
        estimate: Any intercept and then the coefficients, in float64.
        covariance: Theirs, from the Hessian in them and the variances together.
        marks: For each of them, why it has no standard error, or "".
        log_likelihood: Laplace's approximation, with binomial coefficients as in lme4.
        num_parameters: The identified coefficients, the variances and the correlations.
        num_observations: The rows if `y` holds proportions, and otherwise the sum of the weights.
        separating_terms: The terms whose effects separate the classes.
        notes: Cautions about the estimates, which the summary prints.
    """

    model: Multilevel
    pooled: Fit
    variances: Variances
    estimate: Float[np.ndarray, " parameters"]
    covariance: Float[np.ndarray, "parameters parameters"]
    log_likelihood: float
    num_parameters: int
    num_observations: float
    status: Int[Array, ""]
    num_steps: Int[Array, ""]
    marks: tuple[str, ...] = static()
    separating_terms: tuple[str, ...] = static()
    notes: tuple[str, ...] = static()
    class_names: tuple[str, ...] = static()
    weight_kind: str | None = static()

    @property
    def fit_intercept(self) -> bool:
        return self.pooled.fit_intercept

    @property
    def is_singular(self) -> bool:
        """Whether a term's covariance lacks full rank, as with a variance of zero."""
        return any(self.variances.marks)

    def explain(self, feature_names: Sequence[str] | None = None) -> str:
        """How the fit ended, in words, with a remedy if it failed."""
        return self._explain(self._one_status(), feature_names)

    def _explain(self, status: Status, feature_names: Sequence[str] | None = None) -> str:
        steps = int(self.num_steps)
        if status == Status.CONVERGED:
            where = ", on the boundary: see its variances." if self.is_singular else "."
            return f"converged in {steps} steps{where}"
        if status == int(self.pooled.status) and not self.separating_terms:
            cause = self.pooled.explain(feature_names).split(" Add a penalty")[0]
            remedy = " Drop those columns, merge rare categories, or use bayes.hierarchical."
            return cause + remedy * (status == Status.SEPARATED)
        if status == Status.SEPARATED:
            return (
                f"no finite estimate exists: the effects of {self.separating_terms[0]!r} separate "
                "the classes, so their variance grows without limit. Use bayes.hierarchical or, if "
                "no group has both classes, fit one row for each group."
            )
        if status == Status.MAX_STEPS:
            return f"did not converge in {steps} steps; raise max_steps or drop a term."
        return (
            f"did not converge: after {steps} steps the likelihood is flat or rough in some "
            "direction. Drop a slope or a term, or use bayes.hierarchical."
        )

    @on_host()
    def summary(
        self,
        *,
        level: float = 0.95,
        feature_names: Sequence[str] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> MultilevelSummary:
        """Standard errors, tests and intervals. The options are those of `jlogit.summary`."""
        checks.number("level", level, 0, 1, above=True)
        fixed, start = self.model.fixed, int(self.fit_intercept)
        known = fixed.feature_names or [f"x{j}" for j in range(len(fixed.coef))]
        features = _sample.names("feature_names", feature_names, known)
        classes = _sample.names("class_names", class_names, self.class_names)

        def as_model(values: np.ndarray, absent: float) -> Logistic:
            intercept = np.array(values[0] if start else absent, float)
            return Logistic(values[start:], intercept, likelihood=fixed.likelihood)

        estimate, *inference = wald(self.estimate, self.covariance.diagonal(), level)
        notes = () if self.converged else (self.explain(features),)
        pooled_notes = _notes.on_fit(self.pooled, features, set(self.marks))
        notes += pooled_notes[not self.pooled.converged :] + self.notes
        misfit, size = -2 * self.log_likelihood, self.num_parameters
        return MultilevelSummary(
            as_model(estimate, 0),
            *(as_model(values, np.nan) for values in inference),
            odds_ratio=as_model(np.exp(estimate), 1) if fixed.likelihood.is_canonical else None,
            covariance=self.covariance,
            marginal_effects=None,
            log_likelihood=self.log_likelihood,
            deviance=misfit,
            null_deviance=np.nan,
            aic=misfit + 2 * size,
            bic=misfit + float(np.log(self.num_observations)) * size,
            degrees_of_freedom=float(size),
            num_observations=self.num_observations,
            converged=bool(self.converged),
            covariance_kind="model",
            num_groups=None,
            level=level,
            fit_intercept=self.fit_intercept,
            reference_class=0,
            feature_names=features,
            class_names=classes,
            marks=self.marks,
            notes=notes,
            weight_kind=self.weight_kind,
            title=f"Multilevel {fixed.likelihood.title(classes, 0).replace('Binary', 'binary', 1)}",
            variances=self.variances,
            group_counts=tuple(dict.fromkeys((t.name, len(t.levels)) for t in self.model.terms)),
        )
