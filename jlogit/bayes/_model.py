"""The Bayesian model as a NumPyro program."""

import jax.numpy as jnp

from jlogit._arrays import ArrayLike, matmul
from jlogit.bayes import _belief
from jlogit.bayes._belief import Belief
from jlogit.regression import Logistic, _inputs, scores


def numpyro_model(
    prior: Belief,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Logistic:
    """A NumPyro model with jlogit's likelihood, for any of NumPyro's inference methods.

    Its latent site ``"whitened"`` is standard normal, which suits guides and samplers whatever
    the prior's shape. ``"coef"`` and ``"intercept"`` are deterministic sites, and ``"y"`` is
    observed, or drawn if `y` is None. It returns the drawn model, so other models can call it.
    """
    # NumPyro is slow to import, and nothing else in the package needs it.
    import numpyro
    from numpyro import distributions

    from jlogit.bayes._distribution import Bernoulli

    x = _inputs.table(x)
    prior, rows = _belief.checked("prior", prior, x.shape[1]), x.shape[:1]
    weight = _inputs.weights(sample_weight, rows)
    _inputs.check_non_negative("sample_weight", weight, prior.loc.dtype)
    standard = distributions.Normal(jnp.zeros_like(prior.loc), 1).to_event(1)
    whitened = jnp.asarray(numpyro.sample("whitened", standard))
    model = _belief.to_model(prior, prior.loc + matmul(prior.root, whitened))
    numpyro.deterministic("coef", model.coef)
    numpyro.deterministic("intercept", model.intercept)
    likelihood = Bernoulli(scores(model, x, offset=offset), weight, prior.link)
    with numpyro.plate("rows", len(x)):
        numpyro.sample(
            "y", likelihood, obs=None if y is None else jnp.asarray(_inputs.labels(y, rows))
        )
    return model
