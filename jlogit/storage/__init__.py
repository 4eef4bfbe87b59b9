"""Saving and loading, as safetensors. The top-level package exports the same names."""

import os
from collections.abc import Mapping
from typing import Any

from jlogit.storage import _file, _pickles
from jlogit.storage._decode import Decoder
from jlogit.storage._encode import Encoder
from jlogit.storage._pickles import estimator_state

__all__ = ["load", "save"]

_pickles.install()


def save(
    path: str | os.PathLike[str], obj: Any, *, custom: Mapping[str, Any] | None = None
) -> None:
    """Write `obj` to one file, which every later release of jlogit can open.

    The file is replaced in one step, so a failed save leaves the old one whole.

    Args:
        path: Where to write. The folder must exist.
        obj: A model, posterior, result, learner, learner state or tagger; an array, key, number
            or string; or tuples, lists and dicts of these.
        custom: Names for what holds your own code: a link from `links.from_log_cdf`, a likelihood
            from `likelihoods.from_log_prob`, or the dataclass of a family, kernel or learner. The
            file stores the name and the fields, and `load` needs the same mapping.

    Raises:
        ValueError: If a part of `obj` cannot be stored, naming the part.

    Examples:
        >>> import jlogit, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(f"{folder}/model.safetensors", jlogit.Logistic((1.0, 2.0), 0.5))
        ...     load(f"{folder}/model.safetensors").intercept
        0.5
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path is a {type(path).__name__}; call save(path, obj), the path first.")
    encoder = Encoder(_checked(custom))
    _file.write(path, encoder.encode(obj, "obj"), encoder.tensors)


def load(
    path: str | os.PathLike[str],
    *,
    custom: Mapping[str, Any] | None = None,
    allow_rounding: bool = False,
) -> Any:
    """Read what `save` wrote. Nothing in the file is imported or run.

    JAX arrays come back on the default device, and NumPy arrays and Python numbers as they were.

    Args:
        path: The file.
        custom: The mapping that was given to `save`.
        allow_rounding: Whether float64 JAX arrays may become float32 while `jax_enable_x64` is
            off. By default that is an error.

    Raises:
        ValueError: If the file is damaged, is not jlogit's or needs a newer release.
    """
    decoder_options = _checked(custom), bool(allow_rounding)
    try:
        structure, tensors, version = _file.read(path)
        return Decoder(tensors, version, *decoder_options).decode(structure)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else f"it is damaged ({error!r})."
        raise ValueError(f"cannot load {os.fspath(path)}: {cause}") from error


def _checked(custom: Mapping[str, Any] | None) -> Mapping[str, Any]:
    custom = {} if custom is None else custom
    if not isinstance(custom, Mapping) or not all(isinstance(name, str) for name in custom):
        raise ValueError(f"custom is {custom!r}; give a dict from names to your own code.")
    return custom
