"""The layers import only downward, and the public interface changes only on purpose.

After a deliberate addition, record it with ``python -m tests.test_interface``.
"""

import ast
import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest

from jlogit.likelihoods import Likelihood

ROOT = Path(__file__).parent.parent
RECORD = Path(__file__).with_name("public_interface.txt")
PAGES = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/architecture.md"}
MANUAL = "\n".join(page.read_text() for page in PAGES)
LAYERS = [
    "_core",
    "links _quadrature",
    *("likelihoods", "_matrix", "_data", "metrics", "_solvers", "regression", "crf", "sharding"),
    *("_gaussian", "_numpyro", "bayes", "online", "expfam", "tagger"),
    "datasets storage plot formula numpyro sklearn __main__",
]
SOURCES = sorted(set(ROOT.glob("jlogit/**/*.py")) - {ROOT / "jlogit/__init__.py"})


def imports():
    """Each source file, its package, and the parts of a name that it imports from jlogit."""
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                package, *parts = (prefix + alias.name).split(".")
                if package == "jlogit":
                    yield path, path.relative_to(ROOT).parts[1].removesuffix(".py"), parts or [""]


def test_each_layer_imports_only_from_those_above_it():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer.split()}
    for path, own, parts in imports():
        # The top level gathers every layer, so only the last may import it.
        assert level.get(parts[0], len(LAYERS) - 1) <= level[own], f"{path} imports {parts}"


def test_no_package_imports_anothers_private_module_or_name():
    for path, own, (package, *rest) in imports():
        is_private = any(part.startswith("_") for part in rest)
        assert package == own or not is_private, f"{path} imports {package}.{'.'.join(rest)}"


def test_few_lines_ask_how_many_classes_there_are():
    pattern = re.compile(r"num_classes (is|or|and|[=!]=) |\b(if|not) [\w.]*num_classes\b")
    lines = [line for path in SOURCES for line in path.read_text().splitlines()]
    assert len(list(filter(pattern.search, lines))) <= 20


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
        # A constructor or member counts once the manual shows it.
        is_shown = f"{value.__name__}(" in MANUAL or name.startswith("jlogit.sklearn")
        yield name + signature(value) if is_shown and not issubclass(value, Warning) else name
        ours = [base for base in value.__mro__ if base.__module__.startswith("jlogit")]
        for member in sorted({key for base in ours for key in vars(base) if key[0] != "_"}):
            if "_request" in member or not re.search(rf"[.`]{member}\b", MANUAL):
                continue
            if issubclass(value, Likelihood) and member not in ("link", "num_classes"):
                continue
            if inspect.isfunction(found := getattr(value, member)):
                yield f"{name}.{member}{signature(found)}"
            elif isinstance(found, property):
                yield f"{name}.{member}"
    else:
        yield name + signature(value) if inspect.isfunction(value) else name


def interface():
    names = "jlogit", "jlogit.formula", "jlogit.numpyro", "jlogit.sklearn"
    return [line for name in names for line in describe(name, importlib.import_module(name))]


def test_the_public_names_and_signatures_are_as_recorded():
    pytest.importorskip("narwhals")
    assert interface() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(interface()) + "\n")
