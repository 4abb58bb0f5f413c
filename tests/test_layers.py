"""The package's shape: which layer may import which, and what is public."""

import ast
import importlib.util
from pathlib import Path

import pytest

import fusenorm

ROOT = Path(fusenorm.__file__).parent
LAYERS = [
    {
        "norm",
        "expressions",
        "recognition",
        "reference",
        "reference_backward",
        "aten",
        "operands",
        "checks",
        "overlap",
        "tracing",
    },
    {"kernels"},
    {"runtime"},
    {"ops"},
    {"nn", "patching"},
    {"compat"},
    {"__init__", "__version__", "patch", "trace"},
    {"bench", "solution", "cli", "__main__"},
]


def layer(name):
    return next(number for number, names in enumerate(LAYERS) if name in names)


def imports(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.py")), ids=lambda path: str(path.relative_to(ROOT)))
def test_a_layer_imports_only_from_those_above_it(path):
    own = path.relative_to(ROOT).parts[0].removesuffix(".py")
    names = [name.split(".") for name in imports(path)]
    assert all(layer(name[1]) <= layer(own) for name in names if name[0] == "fusenorm")
    packages = {name[0] for name in names}
    assert own != "kernels" or "torch" not in packages
    assert own == "kernels" or path.name == "launch.py" or "triton" not in packages
    assert own == "bench" or not packages & {"diffusers", "transformers", "matplotlib"}


def test_the_public_names():
    operations = {"gated_add", "norm_modulate", "add_norm_modulate", "norm_rope", "weight_norm"}
    assert set(fusenorm.__all__) == operations | {"Norm", "Report", "configure", "nn", "patch", "unpatch", "trace"}
