"""The README's code and commands, read from the file and run, and the manual's links."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from support import BF16, DEVICE, GPU, assert_same_bits
from tiny import TINY

import fusenorm
from fusenorm.bench.suites import SUITES
from fusenorm.cli import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", README, re.DOTALL | re.MULTILINE)
LINES = [line for language, block in BLOCKS if language == "sh" for line in block.splitlines()]
# A comment can offer another command, after a colon.
OFFERED = [found for line in LINES for found in re.findall(r"#.*: ((?:fusenorm|make|pip) .*)", line)]
COMMANDS = [words for line in LINES + OFFERED if (words := shlex.split(line, comments=True))]
# With a GPU, a suite of the benchmark is cut to one case.
ONE_CASE = {name: suite.cases[0].name for name, suite in SUITES.items()} | dict.fromkeys(
    ["ops", "all"], "RMSNorm, 64 x"
)

pytestmark = pytest.mark.usefixtures("plain_cpu")


def commands_of(program):
    return pytest.mark.parametrize("words", [words for words in COMMANDS if words[0] == program], ids=" ".join)


def run(command, folder):
    done = subprocess.run(command, cwd=folder, env=os.environ | {"MAKEFLAGS": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_block_and_command_is_of_a_kind_that_is_run():
    assert {language for language, _ in BLOCKS} - {"text"} == {"python", "sh"}
    assert {words[0] for words in COMMANDS} == {"fusenorm", "make", "pip"}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        text = (page.parent / (file or page.name)).read_text(encoding="utf-8")
        headings = [re.sub(r"[^\w -]", "", line.lower()) for line in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], f"{file}#{anchor}"


def test_the_python_blocks_compile_a_pipeline_and_keep_its_bits():
    transformer = TINY["wan"].build(BF16, DEVICE)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = diffusers.WanPipeline(None, None, None, scheduler, transformer)
    prompt = torch.randn(1, 7, transformer.config.text_dim, device=DEVICE)

    def generate():
        options = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 2, "output_type": "latent"}
        seed = torch.Generator().manual_seed(0)
        return pipe(prompt_embeds=prompt, negative_prompt_embeds=-prompt, generator=seed, **options).frames

    stock, names = generate(), {"pipe": pipe}
    for block in (block for language, block in BLOCKS if language == "python"):
        exec(block, names)
    assert "modules patched" in str(names["report"])
    with fusenorm.trace() as calls:
        assert_same_bits(generate(), stock)
    assert ("add_norm_modulate", "kernel" if GPU else "torch") in {(call.op, call.path) for call in calls}


@commands_of("fusenorm")
def test_a_fusenorm_command(words, checkout, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(checkout, tmp_path / "clone"))
    if "NAME" in words:
        TINY["wan"].build(BF16, "cpu").save_pretrained("NAME")
    measures = words[1] in ("bench", "tune") and "--from" not in words
    if measures and GPU and "--only" not in words:
        words = [*words, "--only", ONE_CASE[words[2] if words[1] == "bench" else "ops"]]
    status, shown = main(words[1:]), capsys.readouterr()
    if measures and not GPU:
        assert status == 1 and "it needs a CUDA GPU" in shown.err
    else:
        assert status == (3 if words[1] == "verify" and not GPU else 0) and shown.out  # with no GPU, nothing is fused


@commands_of("pip")
def test_a_pip_command(words, checkout):
    """Up to the point where it would change this environment. `make package` installs for real."""
    pytest.importorskip("setuptools", minversion="77")
    harmless = ["--dry-run", "--ignore-installed", "--no-deps", "--no-index", "--no-build-isolation"]
    (entry,) = json.loads(run([sys.executable, "-m", *words, *harmless, "--quiet", "--report=-"], checkout))["install"]
    assert (entry["metadata"]["name"], entry["metadata"]["version"]) == ("fusenorm", fusenorm.__version__)
    assert set(re.findall(r"[\[,](\w+)", words[-1])) <= set(entry["metadata"]["provides_extra"])


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@commands_of("make")
def test_a_make_command(words, checkout):
    """The demo runs in this environment. Any other target is only planned, because it would run these tests again."""
    planned = run([*words, "--dry-run"], checkout)
    assert "-m venv" in planned or "package" in planned
    if words[1] == "demo":
        assert "latents equal: True" in run([*words, f"PYTHON={sys.executable}", "STEPS=1"], checkout)
