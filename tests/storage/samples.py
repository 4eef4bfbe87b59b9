"""A small object of each kind, and numbers computed from it.

``python -m tests.storage.samples`` writes the files and answers that are missing from the folder
of the current format version. Never write a released one again: it is there to stay old.
"""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np

import jlogit
from jlogit import bayes, crf, expfam, likelihoods, links, metrics, online, tagger
from jlogit import numpyro as jn
from jlogit.expfam import kernels
from jlogit.storage import _file, save

FOLDER = Path(__file__).parent
X = (2 + np.sin(np.arange(24.0) ** 2).reshape(12, 2)) / 4
Y, CLASSES = np.array([0, 1, 1, 0, 1, 0, 0, 1, 1, 1, 0, 0]), np.arange(12) % 3
COUNTS = np.arange(24).reshape(12, 2) ** 2 % 5
MIXED = np.c_[X, COUNTS, X[::-1], COUNTS + 1, Y[::-1], CLASSES[::-1]]
SENTENCES, TAGS = [[["the"], ["café"]], [["東京"], ["\U0001f600"]]], [["O", "B-X"], ["B-X", "I-X"]]
COLUMNS = "age", "dose"
FRAME = {"y": Y, "age": X[:, 0], "site": np.array(["a", "b", "c"])[CLASSES]}
PAIRS = np.array([[0.4, -0.7], [0.1, 0.9]])

LEARNERS = {
    "adf": lambda: online.adf(drift=0.01, forgetting=0.01),
    "svi": lambda: online.svi(window=16),
    "replay": lambda: online.replay(capacity=48),
    "smc": lambda: online.smc(capacity=48, num_particles=32),
    "gradient_descent": online.gradient_descent,
    "guarded": lambda: online.guarded(online.adf(), radius=2.0),
    "adaptive": lambda: online.adaptive(scales=[1.0, 2.0], drifts=[0.01]),
}


def key():
    return jax.random.key(0)


def prior():
    return bayes.normal_prior(2)


def stream(name):
    learner = LEARNERS[name]()
    return learner, *learner.update(learner.init(key(), prior()), X, Y)


def numpyro_stream():
    learner = online.numpyro_svi(min_rows=8)
    return learner, learner.update(learner.init(key(), prior()), X, Y)[0]


def sequential_model(x, y, classes):
    bayes.numpyro_model(bayes.normal_prior(2, num_classes=classes), x, y)


def sequential_fit():
    svi = jn.SequentialSVI(sequential_model)
    return svi.update(svi.init(key(), X, CLASSES, classes=3), X, CLASSES, classes=3)


def wide_stream(covariance):
    learner = online.adf()
    state = learner.init(key(), bayes.normal_prior(2, covariance=covariance))
    return learner, learner.update(state, X, Y)[0]


def ordinal_prior():
    return bayes.normal_prior(2, likelihood=likelihoods.Ordinal(3, links.probit))


def ordinal_stream():
    learner, named = online.adf(), dataclasses.replace(ordinal_prior(), feature_names=COLUMNS)
    return learner, learner.update(learner.init(key(), named), X, CLASSES)[0]


def multilevel_fit():
    shares = (1 + 3 * CLASSES + Y) / 10
    return jlogit.fit_multilevel(X, shares, jlogit.GroupTerm(CLASSES), sample_weight=10 + 0 * Y)


def binary_fit(link=links.logit):
    return jlogit.fit(X, Y, l2=0.1, link=link)


def mixed_family():
    parts = [
        (expfam.Gaussian("per_class"), [0, 1]),
        (expfam.Poisson(), [2, 3]),
        (expfam.Gamma(), 4),
        (expfam.Exponential(), 5),
        (expfam.Multinomial(), [6, 7]),
        (expfam.Bernoulli(), 8),
        (expfam.Categorical(3), 9),
    ]
    return expfam.Product(*zip(*parts, strict=True))


def standard():
    return expfam.member(expfam.Gaussian(), [0.0, 0.0])


def sampled(function, *args, **options):
    return function(key(), *args, num_chains=2, num_warmup=300, num_samples=20, **options)


def averaged(result):
    return bayes.predict_proba(result.posterior, X)


def sequence_evidence(model):
    return crf.log_partition(expfam.to_chain(model, X))


# How to make each object, and how to use it.
SAMPLES = {
    "logistic": (lambda: binary_fit(links.probit).model, lambda m: jlogit.predict_proba(m, X)),
    "softmax_fit": (
        lambda: jlogit.fit(X, CLASSES, num_classes=3, l1=0.01, l2=0.1),
        lambda fit: jlogit.predict_proba(fit.model, X),
    ),
    "ordinal_fit": (
        lambda: jlogit.fit(X, CLASSES, likelihood=likelihoods.Ordinal(3), l2=0.1),
        lambda fit: jlogit.predict_proba(fit.model, X),
    ),
    "ordinal_belief": (
        lambda: bayes.laplace(ordinal_prior(), X, CLASSES).posterior,
        lambda belief: bayes.predict_proba(belief, X),
    ),
    "ordinal_stream": (ordinal_stream, lambda saved: saved[0].predict_proba(saved[1], X)),
    "diagonal_stream": (
        lambda: wide_stream("diagonal"),
        lambda saved: saved[0].predict_proba(saved[1], X),
    ),
    "low_rank_stream": (
        lambda: wide_stream("low_rank"),
        lambda saved: saved[0].predict_proba(saved[1], X),
    ),
    "named_model": (
        lambda: dataclasses.replace(binary_fit().model, feature_names=COLUMNS),
        lambda model: [jlogit.predict_proba(model, X), model.feature_names == COLUMNS],
    ),
    "links": (
        lambda: [links.logit, links.probit, links.cloglog, links.cauchit],
        lambda each: [link.inverse(0.5) for link in each],
    ),
    "summary": (
        lambda: jlogit.summary(binary_fit(), X, Y),
        lambda table: [table.p_value.coef, table.marginal_effects.std_err],
    ),
    "inference": (
        lambda: (
            jlogit.likelihood_ratio_test(jlogit.fit(X, Y), X, Y, drop=0),
            jlogit.profile_intervals(jlogit.fit(X, Y), X, Y),
            jlogit.predict_interval(jlogit.summary(binary_fit(), X, Y), X[:2]),
            jlogit.influence(binary_fit(), X, Y),
        ),
        lambda each: [each[0].p_value, each[1].to_dict()["upper"], each[2].lower, each[3].leverage],
    ),
    "conditional_fit": (
        lambda: jlogit.fit_conditional(X, Y, CLASSES),
        lambda fit: jlogit.predict_conditional(fit.model, X, CLASSES, y=Y),
    ),
    "multilevel": (
        lambda: (fit := multilevel_fit(), fit.summary()),
        lambda pair: [
            jlogit.predict_multilevel(pair[0].model, X, jlogit.GroupTerm(CLASSES + 1)),
            pair[1].std_err.coef,
        ],
    ),
    "formula": (
        lambda: jlogit.formula.fit("y ~ ns(age, 2) + site", FRAME, l2=0.1),
        lambda result: [result.predict(FRAME), result.effects()["std_err"]],
    ),
    "cross_validation": (
        lambda: jlogit.cross_validate(X, Y, 2, l2=[1.0, 0.1]),
        lambda search: search.mean_log_loss,
    ),
    "calibration": (lambda: metrics.calibration_curve(X[:, 0], Y, num_bins=2), jax.tree.leaves),
    "chain": (lambda: crf.Chain(X, PAIRS, mask=CLASSES > 0), crf.log_partition),
    "segments": (
        lambda: (
            crf.Segments(X.reshape(-1, 2, 2), PAIRS, 4),
            crf.Segmentation(np.array([0, 0, 0, 1, -1, -1]), np.array([1, 0, 1, 1, 0, 0], bool)),
        ),
        lambda pair: crf.log_prob(*pair),
    ),
    "constraints": (
        lambda: crf.allowed_transitions(["B-X", "I-X"]),
        lambda rules: crf.log_partition(
            crf.constrain(crf.Chain(X, PAIRS, mask=CLASSES > 0), rules)
        ),
    ),
    "tagger": (
        lambda: tagger.fit(SENTENCES, TAGS, scheme="BIO").model,
        lambda model: [token["B-X"] for row in tagger.marginals(model, SENTENCES) for token in row],
    ),
    "tagger_fit": (lambda: tagger.fit(SENTENCES, TAGS), lambda fit: [fit.objective, fit.converged]),
    "chunk_scores": (
        lambda: tagger.chunk_scores(TAGS, [TAGS[0]] * 2),
        lambda scores: scores.by_type["X"].f1,
    ),
    "belief": (
        lambda: bayes.laplace(prior(), X, Y).posterior,
        lambda belief: bayes.predict_proba(belief, X),
    ),
    "approximation": (lambda: bayes.svi(key(), prior(), X, Y), averaged),
    "shrinkage_prior": (
        lambda: bayes.horseshoe_prior(2),
        lambda horseshoe: [horseshoe.global_scale, horseshoe.base.std.coef],
    ),
    "nuts": (lambda: sampled(bayes.nuts, prior(), X, Y), averaged),
    "hierarchical": (
        lambda: sampled(bayes.hierarchical, X, Y, CLASSES, num_groups=3, slopes=[0]),
        lambda result: bayes.predict_proba(result.posterior, X, groups=CLASSES),
    ),
    "uncertainty": (lambda: bayes.uncertainty(prior(), X), lambda parts: parts.ignorance),
    **{
        f"online_{name}": (
            lambda name=name: stream(name),
            lambda saved: [saved[0].predict_proba(saved[1], X), saved[2].log_loss],
        )
        for name in LEARNERS
    },
    "numpyro_stream": (numpyro_stream, lambda saved: saved[0].predict_proba(saved[1], X)),
    "sequential_svi": (
        sequential_fit,
        lambda saved: [jn.SequentialSVI(sequential_model).sample(key(), saved[0]), saved[1].error],
    ),
    "bounds": (lambda: online.bounds(prior(), X, Y), lambda bounds: bounds.best),
    "joint": (
        lambda: expfam.fit(mixed_family(), MIXED, Y, smoothing=1.0),
        lambda joint: expfam.predict_proba(joint, MIXED),
    ),
    "statistics": (
        lambda: expfam.statistics(
            expfam.Product([expfam.Gaussian(), expfam.Gamma()], [0, 1]), X, Y
        ),
        lambda totals: expfam.estimate(totals).means,
    ),
    "tilted_sample": (
        lambda: expfam.from_logistic(binary_fit().model, X),
        lambda joint: expfam.predict_proba(joint, X),
    ),
    "mixture": (
        lambda: expfam.fit_mixture(key(), expfam.Poisson(), COUNTS, Y, num_classes=2, max_steps=5),
        lambda fit: fit.model.means,
    ),
    "hmm": (lambda: expfam.fit_hmm(expfam.Gaussian(), X, Y, num_states=2), sequence_evidence),
    "sequence_joint": (
        lambda: expfam.from_crf(jlogit.Logistic(PAIRS, np.zeros(2)), PAIRS, standard()),
        sequence_evidence,
    ),
    "chain_joint": (
        lambda: expfam.from_chain(crf.Chain(X.reshape(3, 4, 2), PAIRS)),
        lambda joint: joint.log_prob(Y[:4]),
    ),
    "prior_shift": (
        lambda: expfam.fit_prior_shift(binary_fit(links.logit).model, X[:5], [1, 1]),
        lambda shift: jlogit.predict_proba(shift.model, X),
    ),
    "kernel_fit": (
        lambda: kernels.fit(kernels.RBF(0.2), X, Y),
        lambda fit: kernels.predict_proba(fit.model, X),
    ),
    "nystrom": (
        lambda: kernels.nystrom(key(), kernels.LaplaceTransform(expfam.Poisson()), X, 2),
        lambda features: features(X),
    ),
    "random_fourier": (
        lambda: kernels.random_fourier(key(), kernels.RBF(), X, 2),
        lambda features: features(X),
    ),
    "fourier_kernel": (
        lambda: kernels.FourierTransform(standard()),
        lambda kernel: kernels.gram(kernel, X[:2]),
    ),
}


def answer(name, value):
    return np.concatenate([np.ravel(part) for part in jax.tree.leaves(SAMPLES[name][1](value))])


def main():
    folder = FOLDER / f"version_{_file.FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name, (make, _) in SAMPLES.items():
        path = folder / f"{name}.safetensors"
        if not path.exists():
            value = make()
            numbers = [float(f"{number:.7g}") for number in answer(name, value).tolist()]
            path.with_suffix(".json").write_text(f"{json.dumps(numbers)}\n")
            save(path, value)
            print("wrote", path.name)


if __name__ == "__main__":
    main()
