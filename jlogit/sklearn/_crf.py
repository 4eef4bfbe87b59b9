"""`CRF`."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jlogit import tagger
from jlogit._core import checks
from jlogit._core.arrays import float_dtype
from jlogit.regression import ConvergenceWarning
from jlogit.sklearn import _base, metrics

# Float32 cannot certify a smaller relative distance from the optimum.
_FINEST_FLOAT32_TOL = 1e-6

_REFUSED = {
    **dict.fromkeys(
        ["pa_type", "c", "error_sensitive", "averaging", "variance", "gamma"],
        "it belongs to a trainer that does not maximise the likelihood; regularise with c1 and c2",
    ),
    "model_filename": "CRFsuite's files are not read or written; pickle the estimator, or call "
    "jlogit.save on its model_",
    "trainer_cls": "to follow the training, use verbose=True or the callback of jlogit.tagger.fit",
}
_TERMS = {
    "^l1 ": "c1 ",
    "^l2 ": "c2 ",
    "^min_count ": "min_freq ",
    "^all_pairs ": "all_possible_states ",
    "train on a mesh, on a sample, or in minibatches with jlogit.crf": "train on fewer sentences",
}
_REMEDIES = {
    "max_steps or l2": "max_iterations or c2",
    r"l2=2 \(in sklearn.CRF, c2=1\)": "c2=1",
    "tol or the penalty": "c2, or epsilon and delta",
}


@dataclasses.dataclass
class TrainingLog:
    """For each step a dict of "num", "loss" and "active_features"."""

    iterations: list[dict[str, float]] = dataclasses.field(default_factory=list)

    @property
    def last_iteration(self) -> dict[str, float] | None:
        return self.iterations[-1] if self.iterations else None


class CRF(BaseEstimator):
    """A linear-chain CRF with the arguments, methods and attributes of sklearn-crfsuite's.

    Minimises ``-sum(log p(labels | sentence)) + c1 * |w|_1 + c2 * |w|^2`` with `jlogit.tagger.fit`.
    An argument that is None has CRFsuite's default.

    Args:
        algorithm: "lbfgs" or "l2sgd", which have the same optimum.
        min_freq: Leave out features that occur less often.
        all_possible_states: Learn every attribute with every label, not only the pairs seen.
        all_possible_transitions: Likewise for a label and the next.
        c1: 0 by default.
        c2: 1 by default.
        max_iterations: The limit on quasi-Newton steps; 2,000 by default.
        epsilon: The smaller of this and `delta` is the relative distance from the least objective
            at which to stop. The default is that of `jlogit.tagger.fit`.
        verbose: Show a progress bar, and the accuracy on `X_dev`.

    The line search, calibration, `num_memories` and `period` settings do not change the optimum,
    and have no effect. Those of other algorithms, `model_filename` and `trainer_cls` are errors.

    Attributes:
        model_: The `jlogit.tagger.Tagger`.
        training_log_: Its `iterations` hold each step's "num", "loss" and "active_features".

    Examples:
        >>> crf = CRF(c2=0.1).fit([[{"word": "the"}, {"word": "cat"}]], [["DET", "NOUN"]])
        >>> crf.predict_single([{"word": "the"}, {"word": "dog"}])
        ['DET', 'NOUN']
    """

    def __init__(
        self,
        algorithm: str | None = None,
        min_freq: float | None = None,
        all_possible_states: bool | None = None,
        all_possible_transitions: bool | None = None,
        c1: float | None = None,
        c2: float | None = None,
        max_iterations: int | None = None,
        num_memories: int | None = None,
        epsilon: float | None = None,
        period: int | None = None,
        delta: float | None = None,
        linesearch: str | None = None,
        max_linesearch: int | None = None,
        calibration_eta: float | None = None,
        calibration_rate: float | None = None,
        calibration_samples: int | None = None,
        calibration_candidates: int | None = None,
        calibration_max_trials: int | None = None,
        pa_type: int | None = None,
        c: float | None = None,
        error_sensitive: bool | None = None,
        averaging: bool | None = None,
        variance: float | None = None,
        gamma: float | None = None,
        verbose: bool = False,
        model_filename: str | None = None,
        keep_tempfiles: bool = False,
        trainer_cls: Any = None,
    ) -> None:
        self.algorithm = algorithm
        self.min_freq = min_freq
        self.all_possible_states = all_possible_states
        self.all_possible_transitions = all_possible_transitions
        self.c1 = c1
        self.c2 = c2
        self.max_iterations = max_iterations
        self.num_memories = num_memories
        self.epsilon = epsilon
        self.period = period
        self.delta = delta
        self.linesearch = linesearch
        self.max_linesearch = max_linesearch
        self.calibration_eta = calibration_eta
        self.calibration_rate = calibration_rate
        self.calibration_samples = calibration_samples
        self.calibration_candidates = calibration_candidates
        self.calibration_max_trials = calibration_max_trials
        self.pa_type = pa_type
        self.c = c
        self.error_sensitive = error_sensitive
        self.averaging = averaging
        self.variance = variance
        self.gamma = gamma
        self.verbose = verbose
        self.model_filename = model_filename
        self.keep_tempfiles = keep_tempfiles
        self.trainer_cls = trainer_cls

    def fit(self, X: Any, y: Any, X_dev: Any = None, y_dev: Any = None) -> Self:
        """Train on sentences in python-crfsuite's item formats, with a label for each token.

        Args:
            X_dev: Scored against `y_dev` once at the end, as "item_accuracy_float" and
                "instance_accuracy_float" in ``training_log_.last_iteration``.
        """
        self._refuse_unsupported()
        if (X_dev is None) != (y_dev is None):
            raise ValueError("pass both X_dev and y_dev, or neither.")
        given = self.max_iterations
        limit = 2000 if given is None else checks.count("max_iterations", given)
        tols = [self._number(name, np.inf) for name in ("epsilon", "delta")]
        tol = None if np.isinf(min(tols)) else min(tols)
        dtype = np.float64 if min(tols) < _FINEST_FLOAT32_TOL else float_dtype()
        log = TrainingLog()

        with (
            _base.precision(dtype),
            _base.progress(self.verbose, given, "step") as bar,
            _base.rewording(_TERMS),
            # The tagger's remedies name its own arguments.
            warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        ):

            def follow(state: tagger.Progress) -> None:
                entry: dict[str, float] = {"num": state.step, "loss": state.objective}
                log.iterations.append(entry | {"active_features": state.num_active})
                if bar is not None:
                    bar.set_postfix(loss=f"{state.objective:.2f}", refresh=False)
                    bar.update()

            result = tagger.fit(
                X,
                y,
                l1=self._number("c1", 0),
                l2=2 * self._number("c2", 1),
                all_pairs=bool(self.all_possible_states),
                all_transitions=bool(self.all_possible_transitions),
                min_count=self.min_freq or 0,
                tol=tol,
                max_steps=limit,
                callback=follow,
            )
        self.model_, self.training_log_ = _base.on_host(result.model), log
        if X_dev is not None:
            self._score_held_out(X_dev, y_dev)
        if not result.converged:
            _base.warn(_base.reworded(result.explain(), _REMEDIES))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable labels of each sentence: an array of lists."""
        return self._apply(tagger.predict, X)

    def predict_single(self, xseq: Any) -> list[Any]:
        """The most probable labels of one sentence."""
        return self.predict([xseq])[0]

    def predict_marginals(self, X: Any) -> np.ndarray:
        """For each sentence a list of dicts, which give each label's probability at a token."""
        return self._apply(tagger.marginals, X)

    def predict_marginals_single(self, xseq: Any) -> list[dict[Any, float]]:
        """`predict_marginals` of one sentence."""
        return self.predict_marginals([xseq])[0]

    def score(self, X: Any, y: Any) -> float:
        """The share of tokens that are tagged right."""
        return metrics.flat_accuracy_score(y, self.predict(X))

    @property
    def classes_(self) -> list[Any]:
        """The labels, in order of appearance."""
        return list(self._model.labels)

    @property
    def attributes_(self) -> list[str]:
        """The attributes that have a weight other than zero."""
        return list(self._model.attributes)

    @property
    def num_attributes_(self) -> int:
        """The length of `attributes_`."""
        return len(self._model.attributes)

    @property
    def state_features_(self) -> dict[tuple[str, Any], float]:
        """The weights by ``(attribute, label)``."""
        return tagger.state_weights(self._model)

    @property
    def transition_features_(self) -> dict[tuple[Any, Any], float]:
        """The weights by ``(label, next label)``."""
        return tagger.transition_weights(self._model)

    @property
    def size_(self) -> int:
        """The bytes of the weights, their indices and the attributes' names."""
        arrays = sum(leaf.nbytes for leaf in jax.tree.leaves(self._model))
        return arrays + len("".join(self.attributes_).encode())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.target_tags.required = False, True
        return tags

    @property
    def _model(self) -> tagger.Tagger:
        # A script that names a model file expects to predict without fitting.
        check_is_fitted(self, msg=_REFUSED["model_filename"] if self.model_filename else None)
        return self.model_

    def _apply(self, function: Callable[[tagger.Tagger, Any], list[Any]], X: Any) -> np.ndarray:
        with _base.precision(self._model.transitions.dtype):
            return np.fromiter(function(self.model_, X), object)

    def _number(self, name: str, default: float) -> float:
        value = getattr(self, name)
        return default if value is None else _base.number(name, value, 0)

    def _refuse_unsupported(self) -> None:
        if self.algorithm not in (None, "lbfgs", "l2sgd"):
            raise ValueError(
                f"algorithm={self.algorithm!r} is not supported: jlogit maximises the likelihood. "
                "Use algorithm='lbfgs', with c1 and c2."
            )
        for name, remedy in _REFUSED.items():
            if getattr(self, name) is not None:
                raise ValueError(f"{name} is not supported: {remedy}.")

    def _score_held_out(self, X_dev: Any, y_dev: Any) -> None:
        predicted = self.predict(X_dev)
        tokens = metrics.flat_accuracy_score(y_dev, predicted)
        sentences = metrics.sequence_accuracy_score(y_dev, predicted)
        if (last := self.training_log_.last_iteration) is not None:
            last.update(item_accuracy_float=tokens, instance_accuracy_float=sentences)
        if self.verbose:
            print(f"Accuracy on X_dev: {tokens:.4f} of tokens, {sentences:.4f} of sentences")
