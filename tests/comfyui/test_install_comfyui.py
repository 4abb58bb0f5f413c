"""`fusenorm install-comfyui`. `test_server.py` has ComfyUI load what it writes."""

import json
import runpy

import pytest
import stand_in

import fusenorm
from fusenorm import cli

NODES = ["FusenormCompileModel", "FusenormCompileVAE"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    return tmp_path / "custom_nodes" / "fusenorm_nodes"


def install(folder):
    return cli.main(["install-comfyui", str(folder.parents[1])])


def test_it_installs_nodes_that_comfyui_can_call(folder):
    assert install(folder) == cli.main(["install-comfyui", str(folder.parent)]) == 0
    found, given = runpy.run_path(folder / "__init__.py"), {"MODEL": stand_in.patcher(), "VAE": stand_in.VAE()}
    assert list(found["NODE_CLASS_MAPPINGS"]) == list(found["NODE_DISPLAY_NAME_MAPPINGS"]) == NODES
    for node in found["NODE_CLASS_MAPPINGS"].values():
        inputs = {name: given[kind] for name, (kind,) in node.INPUT_TYPES()["required"].items()}
        (result,), (kind,) = getattr(node(), node.FUNCTION)(**inputs), node.RETURN_TYPES
        assert isinstance(result, type(given[kind])) and result is not given[kind]


def test_the_folder_has_metadata_and_an_example(folder):
    install(folder)
    example = json.loads((folder / "example_workflows/text_to_image.json").read_text())
    assert {node["type"] for node in example["nodes"]} >= set(NODES)
    metadata = pytest.importorskip("tomllib").loads((folder / "pyproject.toml").read_text())
    assert metadata["project"]["version"] == fusenorm.__version__ and metadata["tool"]["comfy"]["PublisherId"]


@pytest.mark.parametrize(
    ("text", "stays"), [("from fusenorm.comfyui import NODE_CLASS_MAPPINGS", False), ("mine", True)]
)
def test_it_replaces_the_file_of_the_last_release_and_no_other(folder, text, stays):
    (file := folder.with_suffix(".py")).write_text(text)
    assert install(folder) == 0 and file.exists() == stays and (folder / "__init__.py").exists()


def test_it_refuses_another_folder_and_anothers_files(folder, capsys):
    def error():
        with pytest.raises(SystemExit, match="2"):
            install(folder)
        return capsys.readouterr().err

    folder.parent.rmdir()
    assert "custom_nodes is not a folder" in error()
    folder.mkdir(parents=True)
    (file := folder / "__init__.py").write_text("mine")
    assert "is not fusenorm's" in error() and [*folder.iterdir()] == [file] and file.read_text() == "mine"
    file.unlink()
    assert install(folder) == 0
    (folder / "pyproject.toml").unlink()
    (folder / "pyproject.toml").mkdir()
    assert "pyproject.toml cannot be written" in error()
