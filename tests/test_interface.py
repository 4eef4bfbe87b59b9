"""The layers import only downward, and the public interface changes only on purpose.

After a deliberate addition, record it with ``python -m tests.test_interface``.
"""

import ast
import enum
import importlib
import inspect
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RECORD = Path(__file__).with_name("public_interface.txt")
LAYERS = [
    "_core",
    "links _labels _log_probs likelihoods metrics",
    *("_matrix", "_solvers", "regression", "crf", "sharding", "bayes", "online", "expfam"),
    "tagger",
    "_out_of_core datasets storage plot sklearn __main__",
]


def test_each_layer_imports_only_from_those_above_it():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer.split()}
    for path in set(ROOT.glob("jlogit/**/*.py")) - {ROOT / "jlogit/__init__.py"}:
        own = level[path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                package, _, rest = (prefix + alias.name).partition(".")
                if package == "jlogit":
                    # The top level gathers every layer, so only the last may import it.
                    used = level.get(rest.partition(".")[0], len(LAYERS) - 1)
                    assert used <= own, f"{path} imports {prefix}{alias.name}"


def signature(function):
    def shown(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | None):
            parameter = parameter.replace(default=...)
        return parameter.replace(annotation=parameter.empty)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([shown(parameter) for parameter in parameters]))


def describe(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif inspect.isclass(value):
        yield name if issubclass(value, Warning) else name + signature(value)
        ours = [base for base in value.__mro__ if base.__module__.startswith("jlogit")]
        for member in sorted({key for base in ours for key in vars(base) if key[0] != "_"}):
            if inspect.isfunction(found := getattr(value, member)) and "_request" not in member:
                yield f"{name}.{member}{signature(found)}"
            elif isinstance(found, property):
                yield f"{name}.{member}"
    else:
        yield name + signature(value) if inspect.isfunction(value) else name


def interface():
    names = "jlogit", "jlogit.sklearn"
    return [line for name in names for line in describe(name, importlib.import_module(name))]


def test_the_public_names_and_signatures_are_as_recorded():
    pytest.importorskip("narwhals")
    assert interface() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(interface()) + "\n")
