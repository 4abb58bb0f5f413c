"""Workflows queued on ComfyUI's own server, which these tests start on 127.0.0.1. They need it on PYTHONPATH.

Each workflow has a stock branch and one through the nodes. Nothing waits for the compiler, as for users.
"""

import asyncio
import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import save_file
from support import GPU

import fusenorm
from fusenorm import cli
from fusenorm.comfyui import arguments, status

pytest.importorskip("comfy.cli_args")

import aiohttp
import comfy.cli_args
import real_comfy as real

MOST_S = 600  # for the server's start, for one workflow, and for a node to be at full speed
TIMED = re.compile(rf"\w+: ([\d. to]+x as fast|{status.NO_GAIN}|; )+")  # so compiled code has run
SHAPES = {"flux2": "1 128 3 4", "minimax": "1 24 2 4 6, 1 32 2 5"}
seeds = itertools.count()


class Server:
    def __init__(self, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log

    def ask(self, path, body=None):
        async def asked():
            async with aiohttp.request("POST" if body else "GET", self.url + path, json=body) as reply:
                return await reply.json()

        return asyncio.run(asked())

    def run(self, workflow, cancel=False):
        """What its output nodes gave, and each other node's last text. For `cancel`, the seconds that that took."""
        return asyncio.run(asyncio.wait_for(self._run(workflow, cancel), MOST_S))

    async def _run(self, workflow, cancel):
        found, cancelled = {}, None
        async with aiohttp.ClientSession(self.url) as session, session.ws_connect("/ws?clientId=test") as events:
            reply = await session.post("/prompt", json={"prompt": workflow, "client_id": "test"})
            assert reply.ok, await reply.text()
            async for event in events:
                if isinstance(event.data, bytes):  # its kind, the length of the node's id, that id and a text
                    end = 8 + int.from_bytes(event.data[4:8], "big")
                    found[event.data[8:end].decode()] = event.data[end:].decode()
                    if cancel and cancelled is None:
                        cancelled = time.perf_counter()
                        await session.post("/interrupt")
                    continue
                kind, data = event.json()["type"], event.json()["data"]
                assert kind != "execution_error", data
                if kind == "executed":
                    (found[data["node"]],) = data["output"]["hash"]
                elif kind == ("execution_interrupted" if cancel else "execution_success"):
                    return time.perf_counter() - cancelled if cancel else found
        raise AssertionError(self.log.read_text())


def write_models(folder):
    for kind in ("diffusion_models", "loras", "vae"):
        (folder / kind).mkdir(parents=True)
    for name in SHAPES:
        state = real.checkpoint(real.FAMILIES[name])
        save_file(state, folder / f"diffusion_models/{name}.safetensors")
        save_file(
            real.lora(real.model(real.FAMILIES[name], state=state).model, 2), folder / f"loras/{name}.safetensors"
        )
    vae = real.wan_vae(levels=(1, 2, 4, 4), blocks=2, temporal=(False, True, True))
    save_file(vae.first_stage_model.state_dict(), folder / "vae/wan.safetensors")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    write_models(base / "models")
    (base / "custom_nodes").mkdir()
    shutil.copy(Path(__file__).with_name("server_nodes.py"), base / "custom_nodes")
    assert cli.main(["install-comfyui", str(base)]) == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, Path(comfy.cli_args.__file__).parents[1] / "main.py", "--disable-api-nodes"]
    command += ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", base, "--front-end-root", base]
    command += ["--database-url", "sqlite:///:memory:"]
    command += [] if GPU else ["--cpu", "--use-pytorch-cross-attention", "--bf16-unet"]
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(fusenorm.__file__).parents[1]), os.environ["PYTHONPATH"]])
    with (log := base / "log").open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        began = time.perf_counter()
        while "To see the GUI go to" not in log.read_text():
            assert process.poll() is None and time.perf_counter() < began + MOST_S, log.read_text()
            time.sleep(0.2)
        yield Server(port, log)
        assert not re.search("runs eagerly|this call waits|pin_count", log.read_text()), log.read_text()
    finally:
        process.kill()
        process.wait()


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def sampling(name, changes, steps=3, reference=False):
    """`changes` are the nodes between the model's loader and its two branches."""
    workflow = {
        "0": node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default"),
        "inputs": node("Inputs", width=real.TEXT, shapes=SHAPES[name]),
    }
    for i, change in enumerate(changes):
        workflow[str(i + 1)] = node(change["class_type"], model=[str(i), 0], **change["inputs"])
    workflow["node"] = node("FusenormCompileModel", model=[str(len(changes)), 0])
    if reference:
        workflow["reference"] = node("ReferenceLatent", conditioning=["inputs", 0], latent=["inputs", 1])
    prompt, seed = ["reference" if reference else "inputs", 0], next(seeds)
    for branch, model in (("stock", str(len(changes))), ("fused", "node")):
        workflow[f"{branch} sampler"] = node(
            "KSampler", model=[model, 0], positive=prompt, negative=prompt, latent_image=["inputs", 1], seed=seed,
            steps=steps, cfg=1.0, sampler_name="euler", scheduler="simple", denoise=1.0,
        )  # fmt: skip
        workflow[branch] = node("Hash", result=[f"{branch} sampler", 0])
    return workflow


def decoding():
    workflow = {"frame": node("Inputs", width=next(seeds), shapes="1 16 1 4 6")}  # a new width, or it would be cached
    workflow["vae"] = node("VAELoader", vae_name="wan.safetensors")
    workflow["node"] = node("FusenormCompileVAE", vae=["vae", 0])
    for branch, vae in (("stock", "vae"), ("fused", "node")):
        workflow[f"{branch} decode"] = node("VAEDecode", samples=["frame", 1], vae=[vae, 0])
        workflow[branch] = node("Hash", result=[f"{branch} decode", 0])
    return workflow


def lora(name):
    return node("LoraLoaderModelOnly", lora_name=f"{name}.safetensors", strength_model=1.0)


def until_timed(server, make):
    """Every run on the way gives stock's result. Returns the node's texts."""
    texts, began = [], time.perf_counter()
    while len(texts) < 3 or not all(map(TIMED.fullmatch, texts[-1].splitlines())):
        assert time.perf_counter() < began + MOST_S, texts[-1]
        found = server.run(make())
        assert found["fused"] == found["stock"]
        texts.append(found["node"])
        time.sleep(0.5 * (status.COMPILING in texts[-1]))
    return texts


def test_flux_with_a_lora_then_with_the_kv_cache_and_a_cancel(server):
    texts = until_timed(server, lambda: sampling("flux2", [lora("flux2")]))
    assert status.COMPILING in texts[0] and f"fusenorm: Flux: {texts[-1].splitlines()[0]}" in server.log.read_text()
    for _ in range(3):
        found = server.run(sampling("flux2", [node("FluxKVCache")], reference=True))
        assert found["fused"] == found["stock"] and found["node"].count(arguments.PATCHED) == 2
    endless = sampling("flux2", [], steps=10000)
    assert server.run({name: each for name, each in endless.items() if "stock" not in name}, cancel=True) < 5
    until_timed(server, lambda: sampling("flux2", []))


@pytest.mark.parametrize("change", [lora("minimax"), node("ModelComputeDtype", dtype="fp32")], ids=["lora", "dtype"])
def test_minimax_whose_attention_reads_offloaded_weights(server, change):
    until_timed(server, lambda: sampling("minimax", [change]))


def test_a_vae(server):
    """On a CPU its work cannot be deferred, and the node says so."""
    if GPU:
        assert until_timed(server, decoding)[0] == status.FIRST_CALL
        return
    first, second = (server.run(decoding()) for _ in range(2))
    assert first["node"] == status.FIRST_CALL and second["node"].startswith("Decoder3d: stock code, since")
    assert first["fused"] == first["stock"] == second["fused"]


def test_the_example_is_offered_and_lacks_only_its_checkpoint(server):
    assert server.ask("/api/workflow_templates") == {"fusenorm_nodes": ["text_to_image"]}
    example, kinds = server.ask("/api/workflow_templates/fusenorm_nodes/text_to_image.json"), server.ask("/object_info")
    sources, workflow = {link[0]: [str(link[1]), link[2]] for link in example["links"]}, {}
    for each in example["nodes"]:
        linked = {given["name"]: sources[given["link"]] for given in each["inputs"]}
        widgets = [name for name in kinds[each["type"]]["input_order"]["required"] if name not in linked]
        values = [value for value in each["widgets_values"] if value != "increment"]  # only the page uses that
        workflow[str(each["id"])] = node(each["type"], **linked, **dict(zip(widgets, values, strict=True)))
    errors = server.ask("/prompt", {"prompt": workflow})["node_errors"]
    assert [error["extra_info"]["input_name"] for own in errors.values() for error in own["errors"]] == ["ckpt_name"]
    assert "Unable to parse pyproject.toml" not in server.log.read_text()
