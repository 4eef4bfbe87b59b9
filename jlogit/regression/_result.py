"""What a fit returns, and its account of how it ended."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jlogit._core.backend import xp
from jlogit._core.records import record, static
from jlogit._core.status import BAD_VALUE, Result, Status
from jlogit._solvers.progress import first_of
from jlogit.regression._model import Logistic

# The most that rounding the raw coefficients may shift the scores of a converged fit.
MAX_ROUNDING = 0.1
# A feature that moves the scores less than this share of the most that one does is not named.
_LEAST_PART = 1e-2


@record
class Fit(Result):
    """The result of `fit`. Under `vmap` every field gains the batch axis.

    Attributes:
        model: The estimate, or the last iterate if the fit did not converge.
        objective: The penalised, summed loss there, without Firth's term.
        status: A `Status` code.
        num_steps: Newton steps taken on the whole data.
        separating_features: The columns whose coefficients diverge, if the data is separated; or
            those that rounding spoils, if the status is ``IMPRECISE``.
        empty_classes: The classes without a row of positive weight.
        l2: The L2 strength of each feature.
        l1: The L1 strength of each feature, or None.
        fit_intercept: Whether an intercept, or an ordinal model's thresholds, were fitted.
    """

    model: Logistic
    objective: Float[Array, ""]
    status: Int[Array, ""]
    num_steps: Int[Array, ""]
    separating_features: Bool[Array, " features"]
    empty_classes: Bool[Array, " classes"]
    l2: Float[Array, " features"]
    l1: Float[Array, " features"] | None
    fit_intercept: bool = static()
    firth: bool = static()

    def explain(self, feature_names: Sequence[str] | None = None) -> str:
        """One concrete fit's status in words, with a remedy that suits any call or estimator."""
        return self._explain(
            self._one_status(), self.model.feature_names if feature_names is None else feature_names
        )

    def _explain(self, status: Status, feature_names: Sequence[str] | None = None) -> str:
        steps = int(self.num_steps)
        match status:
            case Status.CONVERGED:
                return f"converged in {steps} steps."
            case Status.MAX_STEPS:
                return (
                    f"did not converge in {steps} steps; raise max_steps (in an estimator, "
                    "max_iter) or strengthen the penalty."
                )
            case Status.STALLED:
                return (
                    f"did not converge: rounding stopped progress after {steps} steps. Remove "
                    "nearly collinear columns or strengthen the penalty."
                )
            case Status.SEPARATED:
                if not np.asarray(self.separating_features).any():
                    return "no finite estimate exists: the intercept grows without limit; check y."
                columns = _listed("column", "columns", self.separating_features, feature_names)
                return (
                    f"no finite estimate exists: the classes are separated along {columns}, so "
                    "the coefficients grow without limit. Add a penalty on them (in an estimator, "
                    "a finite C)."
                )
            case Status.EMPTY_CLASS:
                classes = _listed("class", "classes", self.empty_classes, None)
                return (
                    f"no finite estimate exists: y has no rows of {classes}, whose probability "
                    "tends to zero. Add such rows, or number only the classes that have rows."
                )
            case Status.IMPRECISE:
                return self._explain_rounding(feature_names)
            case Status.OUTLIERS:
                return (
                    "did not converge: some rows hold values many thousands of times the typical "
                    "ones, such as a code for missing data, and rounding hides the other rows. "
                    "Replace or clip those values, or take logarithms."
                )
            case _:
                return BAD_VALUE

    def _explain_rounding(self, feature_names: Sequence[str] | None) -> str:
        dtype, flags = self.model.coef.dtype, self.separating_features
        columns = (
            _listed("column", "columns", flags, feature_names) if np.any(flags) else "a column"
        )
        wider = " Or pass x as a float64 NumPy array, and under a trace set jax_enable_x64."
        return (
            f"{dtype} cannot express the estimate: rounding hides part of the effect of {columns}. "
            "That befalls a column that lies far from zero for its spread, or is nearly a "
            "combination of others. Subtract the column's mean, take powers only of centred "
            "columns, replace a code for missing data by a typical value, or drop a column that "
            f"repeats others.{wider * (dtype == np.float32)}"
        )


def final_status(
    solved: Array,
    *,
    lacks_class: Array,
    has_outliers: Array,
    rounding: Array,
    falls_short: Array | bool = False,
) -> Array:
    """A fit's status, from the solver's and from what else was found."""
    is_unfinished = (solved == Status.MAX_STEPS) | (solved == Status.STALLED)
    return first_of(
        (solved == Status.INVALID_INPUT, Status.INVALID_INPUT),
        (lacks_class & ~is_unfinished, Status.EMPTY_CLASS),
        (has_outliers, Status.OUTLIERS),
        (falls_short, Status.IMPRECISE),
        ((solved == Status.CONVERGED) & (rounding.sum(-1).max() > MAX_ROUNDING), Status.IMPRECISE),
        otherwise=solved,
    )


def separating(moves: Float[Array, "*classes features"]) -> Bool[Array, " features"]:
    """The features that take part in a direction that `moves` the scores so far."""
    sizes = xp.abs(xp.atleast_2d(moves)).max(0)
    return sizes > _LEAST_PART * sizes.max(initial=0)


def advice(fit: Fit, *, takes_firth: bool = False) -> str:
    """`Fit.explain` for the warning of a functional call, which can name that call's options."""
    if int(fit.status) != Status.SEPARATED:
        return fit.explain()
    return f"{fit.explain()} Here, try l2=1{' or firth=True' if takes_firth else ''}."


def _listed(one: str, many: str, flags: Array, names: Sequence[str] | None) -> str:
    found = [
        str(i) if names is None else repr(str(names[i])) for i in np.flatnonzero(flags).tolist()
    ]
    more = f" and {len(found) - 12} more" if len(found) > 12 else ""
    return f"{one if len(found) == 1 else many} {', '.join(found[:12])}{more}"
