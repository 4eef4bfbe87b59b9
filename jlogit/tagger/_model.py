"""A trained tagger, the result of training, and the weights by name."""

import numpy as np
from jaxtyping import Array, Float, Int

from jlogit._core import checks
from jlogit._core.records import record, static
from jlogit._core.status import Result, Status

Label = str | int


@record
class Tagger:
    """A linear-chain CRF on named attributes. It holds only the weights that are not zero.

    Attributes:
        weights: What one unit of an attribute adds to the score of a label.
        attribute_ids: Each weight's place in `attributes`.
        label_ids: Each weight's place in `labels`.
        transitions: Entry ``[i, j]`` scores label ``i`` followed by ``j``; ``-inf`` forbids it.
        start: Zero, or ``-inf`` for a label that cannot begin a sentence.
        end: Zero, or ``-inf`` for a label that cannot end one.
        labels: In order of appearance in the training data.
    """

    weights: Float[Array, " features"]
    attribute_ids: Int[Array, " features"]
    label_ids: Int[Array, " features"]
    transitions: Float[Array, "labels labels"]
    start: Float[Array, " labels"]
    end: Float[Array, " labels"]
    labels: tuple[Label, ...] = static()
    attributes: tuple[str, ...] = static()

    def __repr__(self) -> str:
        return f"<Tagger: {len(self.labels)} labels, {len(self.attributes)} attributes>"


@record
class Fit(Result):
    """The result of `tagger.fit`.

    Attributes:
        model: The estimate, or the last iterate if the fit did not converge.
        objective: The penalised, summed negative log-likelihood there.
        gap: A proven bound on how far `objective` lies above its minimum.
        status: A `jlogit.Status` code.
        num_steps: Quasi-Newton steps taken.
        num_features: The weights that were free to be learned, transitions included.
    """

    model: Tagger
    objective: float
    gap: float
    status: int
    num_steps: int
    num_features: int

    def _explain(self, status: Status) -> str:
        steps = int(self.num_steps)
        match status:
            case Status.CONVERGED:
                return f"converged in {steps} steps."
            case Status.MAX_STEPS:
                return f"did not converge in {steps} steps; raise max_steps or l2."
            case Status.SEPARATED:
                return (
                    "no finite estimate exists: some weights fit their tokens perfectly and grow "
                    "without limit. Add a penalty, such as l2=2 (in sklearn.CRF, c2=1)."
                )
            case _:
                return (
                    f"did not converge: rounding stopped progress after {steps} steps. Raise tol "
                    "or the penalty, or bring the attributes' values to one scale."
                )


def state_weights(model: Tagger, *, top: int | None = None) -> dict[tuple[str, Label], float]:
    """The weights by ``(attribute, label)``, largest in magnitude first; all, or the `top` ones."""
    weights, rows, columns = map(np.asarray, (model.weights, model.attribute_ids, model.label_ids))
    return _ranked(weights, rows, columns, model.attributes, model.labels, top)


def transition_weights(
    model: Tagger, *, top: int | None = None
) -> dict[tuple[Label, Label], float]:
    """Like `state_weights`, by ``(label, next label)``. Zero and forbidden pairs are left out."""
    weights = np.asarray(model.transitions)
    rows, columns = np.nonzero(np.isfinite(weights) & (weights != 0))
    return _ranked(weights[rows, columns], rows, columns, model.labels, model.labels, top)


def _ranked(
    weights: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    row_names: tuple,
    column_names: tuple,
    top: int | None,
) -> dict:
    top = None if top is None else checks.count("top", top, 0)
    order = np.argsort(-np.abs(weights), kind="stable")[:top]
    chosen = zip(*(part[order].tolist() for part in (rows, columns, weights)), strict=True)
    return {(row_names[i], column_names[j]): weight for i, j, weight in chosen}
