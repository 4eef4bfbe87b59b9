"""The container: a versioned, checksummed safetensors file that is replaced in one step."""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jlogit.storage._migrations import FORMAT_VERSION

# A tensor, because safetensors limits its header to 100 MB and a tagger's names can be more.
_STRUCTURE = "structure"
# Python strings may hold lone surrogates, which strict UTF-8 refuses.
_ENCODING = ("utf-8", "surrogatepass")


def write(path: str | os.PathLike[str], structure: Any, tensors: dict[str, np.ndarray]) -> None:
    text = json.dumps(structure, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    tensors = {**tensors, _STRUCTURE: np.frombuffer(text.encode(*_ENCODING), np.uint8)}
    header = {"format": "jlogit", "format_version": str(FORMAT_VERSION), "sha256": _digest(tensors)}
    try:
        content = safetensors.numpy.save(tensors, header)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"cannot save {os.fspath(path)}: the names of its {len(tensors) - 1:,} arrays pass the "
            f"100 MB that safetensors allows ({error}). Shorten the dicts' keys, or stack arrays."
        ) from None
    # Resolving writes through a symbolic link instead of replacing it.
    _replace(Path(path).resolve(), content)


def read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, np.ndarray], int]:
    """The structure, the tensors and the format's version."""
    try:
        # Python's own open gives the usual errors for a missing or unreadable file.
        with open(path, "rb"), safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = file.metadata() or {}
            version = _version(header)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"it is truncated or damaged, or was not written by jlogit.save ({error})."
        ) from None
    if header.get("sha256") != _digest(tensors):
        raise ValueError("it is damaged: its contents do not match their checksum.")
    return json.loads(tensors.pop(_STRUCTURE).tobytes().decode(*_ENCODING)), tensors, version


def _version(header: dict[str, str]) -> int:
    if header.get("format") != "jlogit":
        raise ValueError("it is a safetensors file, but was not written by jlogit.save.")
    version = header.get("format_version", "")
    if not version.isdecimal() or int(version) < 1:
        raise ValueError(f"it is damaged: its format version is {version!r}.")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, newer than the {FORMAT_VERSION} that this release "
            "reads; upgrade jlogit."
        )
    return int(version)


def _digest(tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _replace(target: Path, content: bytes) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {target}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"cannot save {target}: it exists and is not a regular file.")
    # Not from tempfile, whose files ignore the umask and would stay unreadable to others.
    temporary = target.with_name(f".jlogit-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
