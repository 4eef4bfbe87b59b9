"""`LogisticRegressionCV`."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
import sklearn
from sklearn import metrics
from sklearn.model_selection import check_cv

from jlogit import links
from jlogit.regression import Fit, Logistic
from jlogit.sklearn import _base
from jlogit.sklearn._linear import LinearClassifier, reciprocal
from jlogit.sklearn._logistic import LogisticRegression
from jlogit.sklearn._problem import Problem, explain

_PEER_VERSION = tuple(int(part) for part in sklearn.__version__.split(".")[:2])
# These must be told the classes, of which a held-out fold may lack one.
_LOSSES = {"neg_log_loss": metrics.log_loss, "neg_brier_score": metrics.brier_score_loss}


class LogisticRegressionCV(LinearClassifier):
    """`LogisticRegression` with `C` and `l1_ratio` chosen by cross-validation.

    A fold is a choice of row weights, so all folds, penalties and the refit share one compilation.

    Args:
        Cs: The values of `C`, or how many to space evenly in the logarithm from 1e-4 to 1e4.
        alphas: ``1 / Cs``, in their place, as from scikit-learn 1.10.
        l1_ratios: The values of `l1_ratio`; by default only 0.
        cv: A number of stratified folds, a splitter, or (train, test) pairs. By default 5 folds, or
            fewer if no class has 5 rows.
        scoring: The name of a scikit-learn scorer, or a scorer; by default accuracy.
        verbose: Show a progress bar.
        refit: Fit all rows with the best values. If false, average each fold's best fit.
        use_legacy_attributes: Shape the attributes as scikit-learn did before 1.10: arrays for `C_`
            and `l1_ratio_`, and dicts by class for `scores_` and `coefs_paths_`. By default as the
            installed version does.

    The other arguments are those of `LogisticRegression`.

    Attributes:
        C_: The chosen value, of those in `Cs_`. `alpha_` and `alphas_` are their reciprocals.
        l1_ratio_: The chosen value, of those in `l1_ratios_`.
        scores_: Shape ``(folds, l1_ratios, Cs)``, like `n_iter_`.
        coefs_paths_: Shape ``(folds, l1_ratios, Cs, classes or 1, features + fit_intercept)``.
        result_: The refit's `jlogit.Fit`, or None.
    """

    def __init__(
        self,
        *,
        Cs: Any = 10,
        alphas: Any = None,
        l1_ratios: Any = None,
        fit_intercept: bool = True,
        cv: Any = None,
        dual: bool = False,
        penalty: str = "auto",
        scoring: Any = None,
        solver: str = "auto",
        tol: float | None = 1e-4,
        max_iter: int = 100,
        class_weight: dict[Any, float] | str | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: float = 1.0,
        multi_class: str = "auto",
        random_state: Any = None,
        use_legacy_attributes: bool | None = None,
        link: str | links.Link = "logit",
        firth: bool = False,
    ) -> None:
        self.Cs = Cs
        self.alphas = alphas
        self.l1_ratios = l1_ratios
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.use_legacy_attributes = use_legacy_attributes
        self.link = link
        self.firth = firth
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.penalty = penalty
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.verbose = verbose
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.multi_class = multi_class
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Search, then fit. `sample_weight` also weighs the scores; `groups` is for `cv`."""
        if self.penalty in (None, "none"):
            raise ValueError(
                "without a penalty there is nothing to choose; use LogisticRegression."
            )
        given = None if self.l1_ratios is None else list(np.atleast_1d(self.l1_ratios))
        self.l1_ratios_ = np.array(self._l1_ratios("l1_ratios", given))
        self.Cs_ = self._grid()
        self.alphas_ = reciprocal(self.Cs_)
        x, indices, given_weight = self._read_training(X, y, sample_weight)
        weight = given_weight * self._class_weights(indices, given_weight)
        labels = self.classes_[indices]
        default = int(np.clip(np.bincount(indices).max(), 2, 5))
        splitter: Any = check_cv(default if self.cv is None else self.cv, labels, classifier=True)
        rows = np.arange(len(labels))
        folds = [(rows[train], rows[test]) for train, test in splitter.split(x, labels, groups)]
        if not folds:
            raise ValueError("cv gave no folds; if it is a generator, it has been used up.")
        problem = Problem(x, indices, self._options())

        shape = len(folds), len(self.l1_ratios_), len(self.Cs_)
        fits: dict[tuple[int, ...], Fit] = {}
        scores = np.empty(shape)
        with _base.progress(self.verbose, scores.size, "fit") as bar:
            for fold, (train, test) in enumerate(folds):
                held_weight = None if sample_weight is None else given_weight[test]
                score = self._held_out_scorer(x[test], indices[test], held_weight)
                trained = weight * np.bincount(train, minlength=len(rows))
                for index, result in self._paths(problem, trained, fold):
                    fits[index], scores[index] = result, score(result.model)
                    if bar is not None:
                        bar.update()
        if failed := [index for index, result in fits.items() if not result.converged]:
            _base.warn(
                f"{len(failed)} of {len(fits)} fits failed, the first in fold {failed[0][0]} at "
                f"C={self.Cs_[failed[0][2]]:g}: {self._explain(fits[failed[0]])}"
            )

        best = _best(scores.mean(0)) if self.refit else None
        picks = [(fold, *(best or _best(scores[fold]))) for fold in range(len(folds))]
        model = jax.tree.map(lambda *leaves: np.mean(leaves, 0), *(fits[i].model for i in picks))
        _, ratio_picks, C_picks = np.transpose(picks[:1] if self.refit else picks)
        C, l1_ratio = float(self.Cs_[C_picks].mean()), float(self.l1_ratios_[ratio_picks].mean())
        self.alpha_ = float(self.alphas_[C_picks].mean())
        self.result_ = problem.fit(weight, C, l1_ratio, model) if self.refit else None
        self._set_model(model if self.result_ is None else self.result_.model)
        self._training = x, indices, weight
        self._set_search(C, l1_ratio, scores, [fits[index] for index in np.ndindex(shape)])
        if self.result_ is not None and not self.result_.converged:
            _base.warn(self._explain(self.result_))
        return self._fitted()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The score that `scoring` names."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return self._scorer(self.classes_)(self, X, y, **weights)

    def _grid(self) -> np.ndarray:
        name, values = ("Cs", self.Cs) if self.alphas is None else ("alphas", self.alphas)
        if name == "alphas" and not np.array_equal(self.Cs, 10):
            raise ValueError("alphas is 1 / Cs; set only one of them.")
        if isinstance(values, numbers.Integral):
            return np.logspace(-4, 4, _base.count(name, values))
        if np.ndim(values) != 1 or len(values) == 0:
            raise ValueError(f"{name} is {values!r}; give a number of values, or a list of them.")
        grid = [_base.number(f"one of {name}", value, 0, above=name == "Cs") for value in values]
        return np.array(grid) if name == "Cs" else reciprocal(grid)

    def _explain(self, result: Fit) -> str:
        return explain(result, self._feature_names, self._class_names)

    def _paths(
        self, problem: Problem, weight: np.ndarray, fold: int
    ) -> Iterator[tuple[tuple[int, ...], Fit]]:
        """Each fit of one fold with its index, from the strongest penalty to the weakest."""
        for i, l1_ratio in enumerate(self.l1_ratios_.tolist()):
            model = problem.zero_model()
            for j in np.argsort(self.Cs_).tolist():
                try:
                    result = problem.fit(weight, float(self.Cs_[j]), l1_ratio, model)
                except ValueError as error:
                    raise ValueError(f"in fold {fold}, {error}") from None
                model = result.model
                yield (fold, i, j), result

    def _scorer(self, classes: np.ndarray) -> Any:
        if isinstance(self.scoring, str) and self.scoring in _LOSSES:
            loss = _LOSSES[self.scoring]
            return metrics.make_scorer(
                loss, response_method="predict_proba", greater_is_better=False, labels=classes
            )
        return metrics.get_scorer(self.scoring or "accuracy")

    def _held_out_scorer(self, x: Any, indices: np.ndarray, weight: np.ndarray | None) -> Any:
        # With class indices as labels, a named score such as "f1" finds its positive class.
        classes = self.classes_ if callable(self.scoring) else np.arange(len(self.classes_))
        probe, scorer = LogisticRegression(), self._scorer(classes)
        probe.classes_, probe.n_features_in_ = classes, self.n_features_in_
        weights = {} if weight is None else {"sample_weight": weight}

        def score(model: Logistic) -> float:
            probe._set_model(model)
            return scorer(probe, x, classes[indices], **weights)

        return score

    def _set_search(self, C: float, l1_ratio: float, scores: np.ndarray, fits: list[Fit]) -> None:
        outputs = len(self.coef_)
        paths = np.array([np.column_stack(_base.coef_and_intercept(f.model)) for f in fits])
        paths = paths.reshape(*scores.shape, outputs, -1)[..., : None if self.fit_intercept else -1]
        steps = np.array([f.num_steps for f in fits]).reshape(scores.shape)
        values: tuple[Any, ...] = C, l1_ratio, scores, paths, steps

        is_legacy = self.use_legacy_attributes
        if _PEER_VERSION < (1, 10) if is_legacy is None else is_legacy:

            def by_Cs(array: np.ndarray) -> np.ndarray:
                return array[:, 0] if self.l1_ratios is None else array.swapaxes(1, 2)

            keys = self.classes_[-outputs:]
            values = (
                np.full(outputs, C),
                np.full(outputs, None if self.l1_ratios is None else l1_ratio),
                dict(zip(keys, itertools.repeat(by_Cs(scores)))),
                {key: by_Cs(paths[..., k, :]) for k, key in enumerate(keys)},
                by_Cs(steps)[None],
            )
        self.C_, self.l1_ratio_, self.scores_, self.coefs_paths_, self.n_iter_ = values


def _best(scores: np.ndarray) -> tuple[int, int]:
    """The indices of the best l1_ratio and C. A tie goes to the earlier C, as in scikit-learn."""
    if np.isnan(scores).all():
        raise ValueError("every score is NaN; choose another scoring, or folds with all classes.")
    j, i = divmod(int(np.nanargmax(scores.T)), len(scores))
    return i, j
