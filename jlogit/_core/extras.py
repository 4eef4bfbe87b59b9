"""Importing the packages that come with an extra."""

import importlib
from types import ModuleType


def require(module_name: str, extra: str) -> ModuleType:
    """Import a module, or say which extra of jlogit installs it."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module_name}: {error}. In the clone of jlogit, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error
