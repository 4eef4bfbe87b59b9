"""The algebra of a precision that is diagonal plus low rank.

In units of a belief's `root` the precision is ``I + U @ U.T``. The belief keeps the orthonormal
factor of the QR decomposition of ``U`` stacked on the identity. With ``B`` its upper block, the
covariance is ``I - B @ B.T``, so that a prediction needs no factorisation and reads only the rows
of ``B`` that its features touch.
"""

from collections.abc import Callable

from jaxtyping import Array, Float

from jlogit._core import backend, control
from jlogit._core.arrays import matmul
from jlogit._core.backend import stop_gradient, xp

Basis = Float[Array, "weights_and_rank rank"]
Factor = Float[Array, "weights rank"]

# A variance is found by subtraction only if at least this share is left, which costs three digits.
LEAST_SHARE = 1e-3


def unit(size: int, like: Array) -> Array:
    return xp.eye(size, dtype=like.dtype)


def blocks(basis: Basis) -> tuple[Factor, Float[Array, "rank rank"]]:
    """``B``, and the upper triangular block below it, whose diagonal is positive."""
    size = basis.shape[-2] - basis.shape[-1]
    return basis[..., :size, :], basis[..., size:, :]


def basis_of(factor: Factor) -> Basis:
    stacked = xp.concatenate([factor, unit(factor.shape[1], factor)])
    # Householder's Q is accurate only beside its largest entry. Cholesky QR, from its triangle,
    # keeps each weight's own digits, which columns of very different units need.
    upper = xp.linalg.qr(stacked, mode="r")
    once = backend.solve_lower(upper.T * xp.sign(xp.diag(upper)), stacked.T)
    return backend.solve_lower(backend.cholesky(matmul(once, once.T)), once).T


def factor_of(basis: Basis) -> Factor:
    """``U``."""
    top, bottom = blocks(basis)
    return backend.solve_lower(bottom.T, top.T).T


def log_det(basis: Basis) -> Array:
    """That of a root of the covariance."""
    return xp.log(xp.diag(blocks(basis)[1])).sum()


def colour(basis: Basis, noise: Float[Array, "*draws weights"]) -> Array:
    """Standard normal `noise` times a square root of the covariance (Andrews' form).

    A draw with its coefficients below it is orthogonal to the basis. On raw columns nearly all of
    the noise cancels, so projecting it again removes rounding that would exceed the draw.
    """
    top, bottom = blocks(basis)
    identity = unit(len(bottom), basis)
    inverse = backend.solve_lower(identity + bottom.T, identity)
    coefficients = matmul(matmul(noise, top), inverse.T)
    draw = noise - matmul(coefficients, top.T)
    below = -coefficients - matmul(coefficients, bottom.T)
    return draw - matmul(matmul(draw, top) + matmul(below, bottom), top.T)


def residual(basis: Basis, columns: Float[Array, "weights count"]) -> Array:
    """Loadings on ``weights + rank`` standard normals, for scores with these `columns`.

    Their first rows are the covariance times `columns`. Projecting twice removes the rounding of
    what cancels.
    """
    rest = xp.pad(columns, [(0, basis.shape[1]), (0, 0)])
    for _ in range(2):
        rest = rest - matmul(basis, matmul(basis.T, rest))
    return rest


def variances(basis: Basis) -> Float[Array, " weights"]:
    """The covariance's diagonal, for a basis that may be stacked."""
    top = blocks(basis)[0]
    squares, rank = (top**2).sum(-1), basis.shape[-1]
    # The squares sum to less than the rank, so at most twice as many weights lose over a half.
    pinned = xp.argsort(-squares, axis=-1)[..., : 2 * rank, None]
    is_pinned = xp.arange(basis.shape[-2]) == pinned
    rest = is_pinned - matmul(xp.take_along_axis(basis, pinned, -2), xp.swapaxes(basis, -1, -2))
    exact = (is_pinned * (rest**2).sum(-1, keepdims=True)).sum(-2)[..., : top.shape[-2]]
    return xp.where(is_pinned.any(-2)[..., : top.shape[-2]], exact, 1 - squares)


def by_subtraction(gram: Array, reference: Array) -> tuple[Array, Array]:
    """The Cholesky factor of `gram`, and whether its pivots are lost beside `reference`."""
    identity = unit(len(gram), gram)
    gram = gram + xp.finfo(gram.dtype).eps ** 2 * identity
    pivots = xp.diag(backend.cholesky(stop_gradient(gram)))
    is_lost = ~(pivots**2 >= LEAST_SHARE * reference).all()
    return backend.cholesky(xp.where(is_lost, identity, gram)), is_lost


def restricted(top: Factor) -> tuple[Basis, Array]:
    """The basis of the marginal of some weights, from their rows of ``B``; and if it is lost."""
    identity = unit(top.shape[1], top)
    lower, is_lost = by_subtraction(identity - matmul(top.T, top), xp.diag(identity))
    return xp.concatenate([top, lower.T]), is_lost


def without_rounded_shift(factor: Factor, sds: Float[Array, "columns classes"]) -> Factor:
    """Rows add no precision to a shift of all classes, so what little `factor` has is rounding."""
    table = factor.reshape(*sds.shape, -1)
    raw = stop_gradient(table / xp.where(sds == 0, 1, sds)[..., None])
    total, sizes = raw.sum(1, keepdims=True), xp.abs(raw).sum(1, keepdims=True)
    is_rounding = xp.abs(total) < xp.finfo(raw.dtype).eps ** 0.5 * sizes.max(2, keepdims=True)
    shares = xp.where(is_rounding, total / xp.where(sizes > 0, sizes, 1), 0)
    return (table - shares * xp.abs(table)).reshape(factor.shape)


def with_floor(diagonal: Array, squares: Array) -> Array:
    """A precision's `diagonal` part, kept from vanishing beside the low-rank part's `squares`.

    A basis cannot hold a factor whose rounding reaches the identity below it: it is no longer
    orthonormal, and a softmax's wide shift of all classes leaks into their differences. The floor
    is far below the rounding of `squares`, so it narrows only that shift.
    """
    return xp.maximum(diagonal, xp.finfo(squares.dtype).eps ** 1.25 * squares)


def leading(
    multiply: Callable[[Factor], Factor], start: Factor, num_passes: int
) -> Float[Array, "weights rank"]:
    """``W`` such that ``W @ W.T`` is the leading part of a matrix whose diagonal is at most 1.

    This is Nyström's approximation after subspace iteration, so it never exceeds the matrix.
    """
    eps = xp.finfo(start.dtype).eps

    def iterate(carry: tuple[Factor, Factor], _: None) -> tuple[tuple[Factor, Factor], None]:
        # The shift keeps the columns independent if the matrix has a lower rank.
        vectors = xp.linalg.qr(carry[1] + eps * carry[0])[0]
        return (vectors, multiply(vectors)), None

    vectors, images = control.scan(iterate, (start, start), length=num_passes)[0]
    # Products with the Ritz vectors themselves resolve weak directions beside strong ones.
    values, rotation = xp.linalg.eigh(stop_gradient(matmul(vectors.T, images)))
    floor = eps * xp.maximum(values[-1], eps)
    vectors = matmul(vectors, rotation * (values > -16 * floor))
    images = multiply(vectors)
    core = xp.triu(matmul(images.T, vectors))[::-1, ::-1] + floor / 16 * unit(len(values), start)
    return backend.solve_lower(backend.cholesky(core), images[:, ::-1].T).T
