"""The package's shape: which layer may import which, and what is public."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

import fusenorm
from fusenorm.dispatch.operation import OPERATIONS

ROOT = Path(fusenorm.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path for path in FILES
}
OPERATION_FOLDERS = sorted(path.parent for path in ROOT.glob("ops/*/__init__.py"))

each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))


def documented_layers():
    """The first column of the table in docs/contributing.md: each file or folder, with the number of its row."""
    text = (Path(__file__).parents[1] / "docs" / "contributing.md").read_text(encoding="utf-8")
    section = text.partition("\n## Layers\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name.rstrip("/"): row for row, cell in enumerate(cells) for name in re.findall(r"`(.*?)`", cell)}


LAYERS = documented_layers()


def entry_of(path):
    return path.relative_to(ROOT).parts[0]


def imports(path):
    """The full name of everything that a file imports, inside its functions too."""
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_files(path):
    names = [name for name in imports(path) if name.partition(".")[0] == "fusenorm"]
    return {MODULES.get(name) or MODULES[name.rpartition(".")[0]] for name in names}


def test_the_docs_list_every_layer():
    assert set(LAYERS) == set(map(entry_of, FILES))


@each_file
def test_a_layer_imports_only_from_those_above_it(path):
    assert [other for other in imported_files(path) if LAYERS[entry_of(other)] > LAYERS[entry_of(path)]] == []


@each_file
def test_large_packages_are_imported_only_where_they_belong(path):
    packages = {name.partition(".")[0] for name in imports(path)}
    is_kernel = entry_of(path) == "kernels" or (entry_of(path) == "ops" and path.name.startswith("kernel"))
    assert not is_kernel or "torch" not in packages
    assert is_kernel or path == ROOT / "runtime" / "launch.py" or "triton" not in packages
    assert entry_of(path) == "bench" or not packages & {"diffusers", "transformers", "matplotlib"}


def test_neither_patching_nor_the_compiler_imports_the_other():
    crossing = {(entry_of(path), entry_of(other)) for path in FILES for other in imported_files(path)}
    assert not crossing & {("patching", "compiler"), ("compiler", "patching")}
    assert crossing >= {("patching", "sites"), ("compiler", "sites"), ("comfyui", "sites")}


def test_no_file_is_in_an_import_circle():
    graphlib.TopologicalSorter({path: imported_files(path) for path in FILES}).prepare()  # its error lists the circle


def test_the_root_has_at_most_seven_files():
    assert len([path for path in ROOT.iterdir() if path.is_file()]) <= 7


@pytest.mark.parametrize("folder", OPERATION_FOLDERS, ids=lambda folder: folder.name)
def test_each_operation_has_the_same_files(folder):
    assert {path.stem for path in folder.glob("*.py")} >= {"functions", "plan", "launch", "operands"}
    assert (folder / "kernel.py").exists()
    assert len(ast.parse((folder / "__init__.py").read_text()).body) == 1  # the exported Solution stubs it


def test_dispatch_names_no_operation():
    """Neither by its registered name, nor by that of one of its functions."""
    names = {*OPERATIONS, *fusenorm.ops.__all__} - {"weight"}  # which is also what a norm calls its parameter
    for path in (ROOT / "dispatch").glob("*.py"):
        strings = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert not strings & names, path


def test_the_public_names():
    operations = {"gated_add", "norm_modulate", "add_norm_modulate", "norm_rope", "weight_norm"}
    operations |= {"group_norm", "channel_norm"}
    assert set(fusenorm.__all__) == operations | {
        "Norm",
        "Report",
        "compile",
        "configure",
        "nn",
        "patch",
        "unpatch",
        "trace",
        "verify",
    }
