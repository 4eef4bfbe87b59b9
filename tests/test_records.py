"""Records as pytrees."""

import dataclasses
import itertools
import pickle

import jax
import numpy as np

from jlogit import Logistic, expfam, links
from jlogit.storage._names import RECORDS, type_named


def test_records_of_different_classes_have_different_structures():
    def structure(cls):
        blank = object.__new__(cls)
        vars(blank).update({field.name: 0 for field in dataclasses.fields(cls)})
        return jax.tree.structure(blank)

    # A likelihood is stored as a record is, but is not a pytree.
    classes = [type_named(name) for name in RECORDS if not name.startswith("likelihoods.")]
    pairs = itertools.combinations(map(structure, classes), 2)
    assert [(a, b) for a, b in pairs if a == b] == []


def test_jit_keeps_many_families_of_one_shape_apart():
    # A cache compares two keys only when seven bits of their hashes agree, so this takes many.
    def scaled(factor):
        class Scaled(expfam.Family):
            def log_partition(self, natural):
                return factor * natural

        return Scaled()

    traced = jax.jit(lambda family, natural: family.log_partition(natural))
    factors = range(2, 152)
    assert [int(traced(scaled(factor), 1)) for factor in factors] == list(factors)


def test_leaves_are_named_by_field_and_static_fields_survive():
    model = Logistic(np.ones(2), 0.0, link=links.probit)
    named = jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path), model)
    assert (named.coef, named.intercept, named.link) == (".coef", ".intercept", links.probit)


def test_a_record_pickled_without_a_newer_field_takes_its_default():
    class Older:
        def __reduce__(self):
            return object.__new__, (Logistic,), {"coef": np.ones(2), "intercept": 0.0}

    model = pickle.loads(pickle.dumps(Older()))
    assert jax.tree.map(np.negative, model).link == links.logit
    assert vars(model)["feature_names"] is None
