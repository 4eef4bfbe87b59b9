"""What goes into a file comes back exactly, or is refused with a reason."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import jlogit
from jlogit.expfam import kernels
from jlogit.storage import load, save
from tests.storage.same import assert_same

GRID = np.arange(12.0).reshape(3, 4)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("values") / "file"


def restored(path, value, **options):
    save(path, value, **options)
    return load(path, **options)


TEXT = st.text(st.characters() | st.sampled_from("\ud83d\ude00\0\"'[]\\"))
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.just(GRID),
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT | st.integers(), inner)
    ),
    max_leaves=8,
)


@given(value=PLAIN)
def test_plain_values_come_back_exactly(path, value):
    assert_same(restored(path, value), value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (GRID.T, GRID[::-1, ::2], np.broadcast_to(1.5, (2, 2)), GRID[:0], np.array(2**40)),
        lambda: (np.float64(0.1), np.float32("nan"), np.int64(3), np.True_, jlogit.Status.STALLED),
        lambda: [jnp.asarray(GRID, kind) for kind in ("bfloat16", "float16", "int8", "bool")],
        lambda: (jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(1, impl="rbg")),
        lambda: jax.random.split(jax.random.key(1), (2, 3)),
        lambda: {"\ud83d\ude00": GRID, "\U0001f600": -GRID, "1": GRID + 1, 1: GRID + 2},
        lambda: [jlogit.Logistic(GRID[0], 0.5, link=jlogit.links.cloglog), jlogit.links.probit],
        lambda: jlogit.Logistic(GRID, GRID[:, 0], num_classes=None),
    ],
)
def test_arrays_keys_and_links_come_back_exactly(path, make):
    assert_same(restored(path, make()), make())


def test_byte_order_and_weak_types_keep_their_meaning(path):
    swapped, weak = restored(path, (GRID.astype(">f8"), jnp.asarray(0.5)))
    np.testing.assert_array_equal(swapped, GRID)
    assert weak.weak_type


def test_float64_is_never_rounded_silently(path):
    with jax.enable_x64():
        model = jlogit.Logistic(jnp.array([0.1, np.inf]), jnp.float64(1 / 3))
        assert_same(restored(path, model), model)
    with pytest.raises(ValueError, match=r"obj\.coef is float64.*jax_enable_x64"):
        load(path)
    assert_same(load(path, allow_rounding=True).coef, jnp.array([0.1, np.inf]))


@pytest.mark.parametrize("large", [2**40, 1e100])
def test_narrowing_never_overflows(path, large):
    with jax.enable_x64():
        save(path, jnp.array([type(large)(7)]))
    assert load(path, allow_rounding=True).tolist() == [7]
    with jax.enable_x64():
        save(path, jnp.array([large]))
    with pytest.raises(ValueError, match="overflows"):
        load(path, allow_rounding=True)


class Cauchy(kernels.Kernel):
    scale: float

    def pair(self, u, v):
        return 1 / (1 + jnp.sum((u - v) ** 2) / self.scale)


LOGLOG = jlogit.links.from_log_cdf(lambda s: -jnp.exp(-s), name="logit")
OWN = kernels.KernelLogistic(
    kernels.Similarities(Cauchy(2.0), GRID[0], GRID), jlogit.Logistic(GRID[:, 0], 0.0, link=LOGLOG)
)


def test_own_code_is_stored_by_the_names_given(path):
    custom = {"kernel": Cauchy, "link": LOGLOG}
    assert_same(restored(path, OWN, custom=custom), OWN)
    for missing in custom:
        with pytest.raises(ValueError, match=f"custom={{'{missing}': ...}}"):
            load(path, custom={name: value for name, value in custom.items() if name != missing})


def poisson(score, y):
    return y * score - jnp.exp(score)


def test_ones_own_likelihood_is_stored_by_the_name_given(path):
    first, equal = (jlogit.likelihoods.from_log_prob(poisson, name="counts") for _ in range(2))
    model = jlogit.Logistic(GRID[0], 0.0, likelihood=first)
    with pytest.raises(ValueError, match=r"obj\.likelihood: .* custom={'counts': likelihood}"):
        save(path, model)
    assert restored(path, model, custom={"counts": equal}).likelihood is equal
    with pytest.raises(ValueError, match=r"custom={'counts': \.\.\.}"):
        load(path)


def test_ones_own_link_is_stored_inside_an_ordinal_likelihood(path):
    model = jlogit.Logistic(GRID[0], 0.0, GRID[1], link=LOGLOG)
    assert_same(restored(path, model, custom={"link": LOGLOG}), model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OWN, r"obj\.features\.kernel: Cauchy is your own class"),
        (lambda: OWN.linear, r"obj\.likelihood\.link: the link 'logit' holds code"),
        (lambda: {"f": [print]}, r"obj\['f'\]\[0\]: it is a builtin_function"),
        (lambda: {(1, 2): 3}, "key"),
        (lambda: collections.namedtuple("Pair", "a b")(1, 2), "it is a Pair"),
        (lambda: np.array([print]), "dtype is object"),
        (lambda: np.array(["a"]), "strings as a list"),
        (lambda: np.ma.masked_less(GRID, 1), "masked"),
        (lambda: jlogit.as_sparse(sparse.eye(2)), "it is a Sparse"),
    ],
)
def test_what_cannot_come_back_is_refused(path, make, message):
    with pytest.raises(ValueError, match=message):
        save(path, make())


def test_misplaced_calls_say_so(path):
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: save(path, x))(1.0)
    with pytest.raises(ValueError, match="the path first"):
        save(OWN, path)
    with pytest.raises(ValueError, match="give a dict"):
        load(path, custom=[LOGLOG])
