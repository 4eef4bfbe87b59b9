"""From the options of a call to its likelihood."""

from typing import Any

from jlogit import links
from jlogit._core import checks
from jlogit.likelihoods._base import Likelihood
from jlogit.likelihoods._bernoulli import Bernoulli
from jlogit.likelihoods._categorical import Categorical


def resolve(likelihood: Any = None, link: Any = links.logit, num_classes: Any = None) -> Likelihood:
    """The checked likelihood that is given, or that `link` and `num_classes` stand for."""
    if likelihood is not None:
        if not isinstance(likelihood, Likelihood):
            raise ValueError(
                f"likelihood is {likelihood!r}; pass one from jlogit.likelihoods, such as "
                "likelihoods.Ordinal(3) or likelihoods.from_log_prob(function)."
            )
        if link not in (links.logit, likelihood.link) or num_classes not in (
            None,
            likelihood.num_classes,
        ):
            raise ValueError(
                f"link or num_classes contradicts likelihood={likelihood}; give likelihood alone."
            )
    elif num_classes is None:
        likelihood = Bernoulli(link)
    else:
        if isinstance(link, links.Link) and link is not links.logit:
            raise ValueError(
                f"the {link.name} link is for binary and ordered classes; leave out num_classes, "
                "or pass likelihood=likelihoods.Ordinal(num_classes, link)."
            )
        Bernoulli(link).check()
        likelihood = Categorical(checks.count("num_classes", num_classes, 2))
    likelihood.check()
    return likelihood


def require(likelihood: Likelihood, call: str, *kinds: type[Likelihood]) -> None:
    """Refuse, in the name of `call`, a likelihood that is not one of `kinds`."""
    if not isinstance(likelihood, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"{call} takes a {names} likelihood, and not {likelihood}.")
