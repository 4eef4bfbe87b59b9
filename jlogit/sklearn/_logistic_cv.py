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
from sklearn.utils import metadata_routing
from sklearn.utils.validation import check_is_fitted

from jlogit import links
from jlogit._core import checks
from jlogit.regression import Fit
from jlogit.sklearn import _base, _reading, _scoring
from jlogit.sklearn._linear import LinearClassifier, chosen, reciprocal
from jlogit.sklearn._logistic import LogisticRegression
from jlogit.sklearn._problem import Training, has_failed

_PEER_VERSION = tuple(int(part) for part in sklearn.__version__.split(".")[:2])
# What each fit of a search has in common with the search itself.
_SHARED = (
    *("classes_", "n_features_in_", "class_weight", "dual", "firth", "fit_intercept"),
    *("intercept_scaling", "link", "max_iter", "multi_class", "random_state", "solver", "tol"),
)


class LogisticRegressionCV(LinearClassifier):
    """`LogisticRegression` with `C` and `l1_ratio` chosen by cross-validation.

    A fold is a choice of row weights, so on a large table all fits share one compilation.

    Args:
        Cs: The values of `C`, or how many to space evenly in the logarithm from 1e-4 to 1e4.
        alphas: ``1 / Cs``, in their place, as from scikit-learn 1.10.
        l1_ratios: The values of `l1_ratio`; by default only 0.
        cv: A number of stratified folds, a splitter, or (train, test) pairs. By default 5 folds, or
            fewer if no class has 5 rows.
        scoring: The name of a scikit-learn scorer, or a scorer; by default accuracy.
        verbose: Show a progress bar.
        refit: Fit all rows with the best values. If false, average each fold's best fit, leaving
            out the folds whose training rows lack a class.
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
        backend: str = "auto",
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
        self.backend = backend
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

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Search, then fit. `sample_weight` also weighs the scores; `groups` is for `cv`.

        With metadata routing on, `cv` and a scorer object get what they request, of `params` too.
        """
        if self.penalty in (None, "none"):
            raise ValueError(
                "without a penalty there is nothing to choose; use LogisticRegression."
            )
        ratios = chosen(self.l1_ratios)
        given = None if ratios is None else list(np.atleast_1d(ratios))
        self.l1_ratios_ = np.array(self._l1_ratios("l1_ratios", given))
        self.Cs_ = self._grid()
        self.alphas_ = reciprocal(self.Cs_)
        x, indices, given_weight = self._read_training(X, y, sample_weight)
        weight = given_weight * self._class_weights(indices, given_weight)
        labels = self.classes_[indices]
        if sample_weight is not None:
            params["sample_weight"] = given_weight
        split_params, score_params = self._routed("fit", groups=groups, **params)
        default = int(np.clip(np.bincount(indices).max(), 2, 5))
        splitter: Any = check_cv(default if self.cv is None else self.cv, labels, classifier=True)
        rows = np.arange(len(labels))
        splits = splitter.split(x, labels, **split_params)
        folds = [(rows[train], rows[test]) for train, test in splits]
        if not folds:
            raise ValueError("cv gave no folds; if it is a generator, it has been used up.")
        problem = Training(x, indices, self._options())

        shape = len(folds), len(self.l1_ratios_), len(self.Cs_)
        fits: dict[tuple[int, ...], Fit] = {}
        scores = np.empty(shape)
        scorer = _scoring.with_classes(self._scorer(), self.classes_)
        with _base.progress(self.verbose, scores.size, "fit") as bar:
            for fold, (train, test) in enumerate(folds):
                held, held_params = x[test], _reading.of_rows(score_params, test, len(rows))
                trained = weight * np.bincount(train, minlength=len(rows))
                for index, result in self._paths(problem, trained, fold):
                    candidate = self._candidate(result, *index[1:])
                    fits[index] = result
                    scores[index] = scorer(candidate, held, labels[test], **held_params)
                    if bar is not None:
                        bar.update()
        if failed := [index for index, result in fits.items() if has_failed(result)]:
            _base.warn(
                f"{len(failed)} of {len(fits)} fits failed, the first in fold {failed[0][0]} at "
                f"C={self.Cs_[failed[0][2]]:g}: {self._explain(fits[failed[0]])}"
            )

        picks = self._picks(scores, fits)
        model = jax.tree.map(lambda *leaves: np.mean(leaves, 0), *(fits[i].model for i in picks))
        _, ratio_picks, C_picks = np.transpose(picks[:1] if self.refit else picks)
        C, l1_ratio = float(self.Cs_[C_picks].mean()), float(self.l1_ratios_[ratio_picks].mean())
        self.alpha_ = float(self.alphas_[C_picks].mean())
        if self.refit:
            self._set_result(problem.fit(weight, C, l1_ratio, model))
        else:
            self.result_ = None
            self._set_model(model)
        self._set_training(x, indices, weight)
        self._set_search(C, l1_ratio, scores, [fits[index] for index in np.ndindex(shape)])
        if self.result_ is not None and has_failed(self.result_):
            _base.warn(self._explain(self.result_))
        return self._fitted()

    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """The score that `scoring` names. With metadata routing on, `params` are for the scorer."""
        check_is_fitted(self)
        scorer = self._scorer()
        if not _scoring.reads_labels_only(scorer):
            scorer = _scoring.with_classes(scorer, self.classes_)
        params = self._routed("score", sample_weight=sample_weight, **params)[1]
        X, y, params = _reading.counted(X, y, params)
        return scorer(self, X, y, **params)

    def get_metadata_routing(self) -> Any:
        """Routes metadata to `cv` and to a scorer object. A named score takes the weights."""
        own: Any = super().get_metadata_routing()
        split, score = metadata_routing.MethodMapping(), metadata_routing.MethodMapping()
        router = metadata_routing.MetadataRouter(owner=self)
        router.add(splitter=self.cv, method_mapping=split.add(caller="fit", callee="split"))
        passed_on = [(own.fit, "groups")]
        if callable(self.scoring):
            score.add(caller="fit", callee="score").add(caller="score", callee="score")
            router.add(scorer=self.scoring, method_mapping=score)
            passed_on.append((own.score, "sample_weight"))
        # What is only passed on needs its consumer's request, and none of the estimator's.
        for request, name in passed_on:
            if request.requests.get(name) is None:
                request.add_request(param=name, alias=False)
        return router.add_self_request(own)

    def _routed(self, method: str, **params: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments for the splitter, and those for the scorer."""
        params = {name: value for name, value in params.items() if value is not None}
        weights = {name: params[name] for name in params.keys() & {"sample_weight"}}
        if sklearn.get_config()["enable_metadata_routing"]:
            if not callable(self.scoring):
                params.pop("sample_weight", None)
            routed: Any = metadata_routing.process_routing(self, method, **params)
            split = routed.splitter.split if method == "fit" else {}
            return split, routed.scorer.score if callable(self.scoring) else weights
        if unknown := sorted(params.keys() - {"sample_weight", "groups"}):
            raise ValueError(
                f"{method} takes {_base.listed(unknown)} only with "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        return {"groups": params.get("groups")}, weights

    def _grid(self) -> np.ndarray:
        name, values = (
            ("Cs", chosen(self.Cs, 10)) if self.alphas is None else ("alphas", self.alphas)
        )
        if name == "alphas" and not np.array_equal(chosen(self.Cs, 10), 10):
            raise ValueError("alphas is 1 / Cs; set only one of them.")
        if isinstance(values, numbers.Integral):
            return np.logspace(-4, 4, checks.count(name, values))
        if np.ndim(values) != 1 or len(values) == 0:
            raise ValueError(f"{name} is {values!r}; give a number of values, or a list of them.")
        grid = [_base.number(f"one of {name}", value, 0, above=name == "Cs") for value in values]
        return np.array(grid) if name == "Cs" else reciprocal(grid)

    def _more_penalty(self) -> str:
        return "use smaller, finite Cs" if self.alphas is None else "raise alphas"

    def _paths(
        self, problem: Training, weight: np.ndarray, fold: int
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

    def _scorer(self) -> Any:
        return metrics.get_scorer(chosen(self.scoring) or "accuracy")

    def _candidate(self, result: Fit, ratio_index: int, C_index: int) -> LogisticRegression:
        """One fit of the search as the estimator that a scorer is given."""
        candidate = LogisticRegression(
            C=float(self.Cs_[C_index]), l1_ratio=float(self.l1_ratios_[ratio_index])
        )
        for name in _SHARED:
            setattr(candidate, name, getattr(self, name))
        candidate._set_fit(result)
        return candidate

    def _picks(self, scores: np.ndarray, fits: dict[tuple[int, ...], Fit]) -> list[tuple[int, ...]]:
        """The indices of the chosen fits, one for each fold that counts."""
        # A score such as the AUC is undefined on a fold of one class, under every penalty alike.
        is_scored = np.isfinite(scores).any((1, 2))
        folds = np.flatnonzero(is_scored | ~is_scored.any()).tolist()
        best = _best(scores[folds].mean(0)) if self.refit else None
        # A fit without some class is scored like any other, but would spoil an average of models.
        empty = {fold: fits[fold, 0, 0].empty_classes.sum() for fold in folds}
        whole = [fold for fold in folds if empty[fold] == min(empty.values())]
        return [(fold, *(best or _best(scores[fold]))) for fold in whole]

    def _set_search(self, C: float, l1_ratio: float, scores: np.ndarray, fits: list[Fit]) -> None:
        outputs = len(self.coef_)
        paths = np.array([np.column_stack(_base.coef_and_intercept(f.model)) for f in fits])
        paths = paths.reshape(*scores.shape, outputs, -1)[..., : None if self.fit_intercept else -1]
        steps = np.array([f.num_steps for f in fits]).reshape(scores.shape)
        values: tuple[Any, ...] = C, l1_ratio, scores, paths, steps

        is_legacy, has_ratios = (
            chosen(self.use_legacy_attributes),
            chosen(self.l1_ratios) is not None,
        )
        if _PEER_VERSION < (1, 10) if is_legacy is None else is_legacy:

            def by_Cs(array: np.ndarray) -> np.ndarray:
                return array.swapaxes(1, 2) if has_ratios else array[:, 0]

            keys = self.classes_[-outputs:]
            values = (
                np.full(outputs, C),
                np.full(outputs, l1_ratio if has_ratios else None),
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
