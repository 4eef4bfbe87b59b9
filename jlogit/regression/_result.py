"""What a fit returns, and its account of how it ended."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jlogit._core.records import record, static
from jlogit._core.status import Status
from jlogit.regression._model import Logistic


@record
class Fit:
    """The result of `fit`. Under `vmap` every field gains the batch axis.

    Attributes:
        model: The estimate, or the last iterate if the fit did not converge.
        objective: The penalised, summed loss there, without Firth's term.
        status: A `Status` code.
        num_steps: Newton steps taken on the whole data.
        separating_features: The columns whose coefficients diverge, if the data is separated.
        empty_classes: The classes without a row of positive weight.
        l2: The L2 strength of each feature.
        l1: The L1 strength of each feature, or None.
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

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.status == Status.CONVERGED.value

    def explain(self, feature_names: Sequence[str] | None = None) -> str:
        """One concrete fit's status in words, with a remedy that suits any call or estimator."""
        if np.ndim(self.status):
            raise ValueError("this is a stack of fits; pick one with jax.tree.map first.")
        steps = int(self.num_steps)
        match Status(int(self.status)):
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
                return (
                    f"{self.model.coef.dtype} cannot express the estimate: a column lies so far "
                    "from zero, for its spread, that the intercept rounds away the fit. Subtract "
                    "the column's mean."
                )
            case Status.OUTLIERS:
                return (
                    "did not converge: some rows hold values many thousands of times the typical "
                    "ones, such as a code for missing data, and rounding hides the other rows. "
                    "Replace or clip those values, or take logarithms."
                )
            case Status.INVALID_INPUT:
                return "the input holds a bad value; the call names it outside jit and vmap."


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
