"""Design matrices: centred, scaled, with a column of ones last when there is an intercept."""

from jlogit._matrix.dense import pair_index, standardise
from jlogit._matrix.design import Design
from jlogit._matrix.host import to_device
from jlogit._matrix.products import product, split_product

__all__ = ["Design", "pair_index", "product", "split_product", "standardise", "to_device"]
