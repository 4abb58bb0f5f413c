"""The sdist, the wheel that is built from it, and the wheel's code with nothing but PyTorch beside it.

`make package` goes further, and installs them into clean environments.
"""

import email
import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

import fusenorm

pytest.importorskip("setuptools", minversion="77")

HIDDEN = ["accelerate", "diffusers", "huggingface_hub", "matplotlib", "numpy", "peft", "transformers", "triton"]
COMMANDS = ["--version", "check", "export-solution", "verify .", "bench ops", "bench models", "tune"]
ALONE = """
import contextlib, importlib, io, json, pkgutil, sys
hidden, commands = json.loads(sys.argv[1])
sys.modules.update(dict.fromkeys(hidden))
import torch, fusenorm
from fusenorm import cli, compat
from fusenorm.bench import demo

def outcome(main, command):
    with contextlib.redirect_stdout(shown := io.StringIO()), contextlib.redirect_stderr(shown):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
    return status, shown.getvalue()

for module in pkgutil.iter_modules(compat.__path__, "fusenorm.compat."):
    importlib.import_module(module.name)
model = torch.nn.Sequential(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(8, 8)), torch.nn.LayerNorm(8))
x = torch.randn(2, 8)
want, report = model(x), fusenorm.patch(model)
with fusenorm.trace() as calls:
    equal = torch.equal(model(x), want) and torch.equal(fusenorm.gated_add(x, x), x + x)
found = {"file": fusenorm.__file__, "patched": report.patched, "equal": equal, "paths": [c.path for c in calls]}
print(json.dumps(found | {c: outcome(cli.main, c) for c in commands} | {"demo": outcome(demo.main, "")}))
"""

OFFERED = """
import importlib.metadata, json, runpy, sys, torch
from fusenorm import cli
cli.main(["install-comfyui", "."])
nodes = runpy.run_path("custom_nodes/fusenorm_nodes/__init__.py")["NODE_CLASS_MAPPINGS"]
found = {"nodes": {name: sys.modules[node.__module__].__file__ for name, node in nodes.items()}}
found["light"] = "torch._dynamo" not in sys.modules
(own,) = importlib.metadata.distributions(name="fusenorm", path=[sys.argv[1]])
(entry,) = own.entry_points.select(group="torch_dynamo_backends", name="fusenorm")
found["backend"] = entry.load().__code__.co_filename
found["by name"] = torch._dynamo.lookup_backend("fusenorm") is entry.load()
print(json.dumps(found))
"""


def python(code, *arguments, folder, path=""):
    """The last line that it prints, with no GPU in sight."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join([str(path), os.getenv("PYTHONPATH", "")])}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def build(kind, source, destination):
    code = f"import sys, setuptools.build_meta as backend; print(backend.build_{kind}(sys.argv[1]))"
    return destination / python(code, destination, folder=source)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def sdist(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    with tarfile.open(build("sdist", checkout, folder)) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"fusenorm-{fusenorm.__version__}"


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(file := build("wheel", sdist, folder)) as archive:
        archive.extractall(folder / "unpacked")
    assert file.name == f"fusenorm-{fusenorm.__version__}-py3-none-any.whl"
    return folder / "unpacked"


@pytest.fixture(scope="module")
def alone(wheel):
    return json.loads(python(ALONE, json.dumps([HIDDEN, COMMANDS]), folder=wheel.parent, path=wheel))


def test_the_sdist_has_all_that_make_test_needs(sdist, checkout):
    assert all(files_in(sdist / folder) == files_in(checkout / folder) for folder in ("tests", "docs"))
    assert all((sdist / name).is_file() for name in ("Makefile", "constraints.txt", "LICENSE"))


def test_the_wheel_has_every_file_of_the_package_and_no_other(wheel, checkout):
    assert {path.name for path in wheel.iterdir()} == {"fusenorm", f"fusenorm-{fusenorm.__version__}.dist-info"}
    shipped = {path for path in files_in(wheel / "fusenorm") if path.suffix != ".pyc"}
    assert shipped == files_in(checkout / "src" / "fusenorm")


def test_the_wheel_requires_only_torch(wheel):
    (about,) = wheel.glob("*.dist-info")
    metadata = email.message_from_bytes((about / "METADATA").read_bytes())
    assert [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line] == ["torch>=2.10"]
    assert (metadata["License-Expression"], metadata["Requires-Python"]) == ("MIT", ">=3.10")
    assert (about / "licenses" / "LICENSE").is_file()
    assert "fusenorm = fusenorm.cli:main" in (about / "entry_points.txt").read_text()


def test_the_library_works_with_torch_alone(alone, wheel):
    assert alone["file"] == str(wheel / "fusenorm" / "__init__.py")
    assert (alone["patched"], alone["equal"], set(alone["paths"])) == (
        ["0.parametrizations.weight.0", "1"],
        True,
        {"torch"},
    )


def test_each_command_works_with_torch_alone_or_says_what_it_needs(alone):
    no_gpu, no_extra = (1, "it needs a CUDA GPU"), (2, "which the bench extra installs")
    expected = {
        "--version": [(0, fusenorm.__version__)],
        "check": [(0, "no CUDA GPU")],
        "export-solution": [(0, "add_rmsnorm")],
        "verify .": [no_extra],
        "bench ops": [no_gpu, no_extra],
        "bench models": [no_extra],
        "tune": [no_gpu],
        "demo": [no_extra],
    }
    for command, outcomes in expected.items():
        status, shown = alone[command]
        assert any(status == code and text in shown for code, text in outcomes), (command, status, shown)


def test_the_wheel_offers_the_back_end_by_name_and_the_nodes(wheel, tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    nodes = dict.fromkeys(["FusenormCompileModel", "FusenormCompileVAE"], str(wheel / "fusenorm/comfyui/nodes.py"))
    expected = {"nodes": nodes, "light": True, "backend": str(wheel / "fusenorm/compiler/backend.py"), "by name": True}
    assert json.loads(python(OFFERED, wheel, folder=tmp_path, path=wheel)) == expected


def test_the_import_loads_nothing_that_takes_long(wheel):
    """That is what keeps it under 0.2 s. Dynamo alone, or Triton, would take several times as long."""
    code = "import sys, torch; before = set(sys.modules); import fusenorm; print(*set(sys.modules) - before)"
    loaded = python(code, folder=wheel.parent, path=wheel).split()
    assert [name for name in loaded if name.partition(".")[0] not in {"fusenorm", *sys.stdlib_module_names}] == []
    assert [name for name in loaded if name.startswith(("fusenorm.bench", "fusenorm.comfyui", "fusenorm.compat"))] == []
