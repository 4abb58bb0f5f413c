"""A graph whose code comes from a worker, or from the file that a worker of an earlier process has left."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from ..dispatch.selfcheck import verdicts_of
from ..runtime import waiting, workers
from ..runtime.cache import remember
from ..runtime.device import identity
from ..sites.outcomes import summary
from . import building, inductor, parallel_build
from .building import Code
from .description import Description

_MOST_CODES = 16
_AMPLE_BYTES = 8e9  # four times the contexts of all workers


class Background:
    """Inductor may write code for only some of the sizes that Dynamo's guards let through, so there can be several."""

    def __init__(self, name: str, description: Description, values: Sequence[Any]) -> None:
        """`values` are the fake results of the graph's nodes."""
        self._name, self._description = name, description
        self._devices = parallel_build.devices_among(values)
        self._checks = parallel_build.usual_checks(self._devices)
        self._positions = [symbol.position for symbol in description.symbols]
        self._codes: list[Code] = []
        self._by_sizes: dict[tuple[int, ...], Code] = {}
        self._job: Future[None] | None = None
        self._verdicts: dict[Any, Any] | None = None

    def code_for(self, inputs: Sequence[Any]) -> Code | None:
        """None while it is not ready. Raises if it cannot be compiled."""
        sizes = tuple([inputs[i] for i in self._positions])
        while (code := self._by_sizes.get(sizes)) is None:
            if (code := next((code for code in self._codes if code.serves(sizes)), None)) is not None:
                return remember(self._by_sizes, sizes, code)
            if len(self._codes) >= _MOST_CODES:
                raise RuntimeError(f"its sizes need more than {_MOST_CODES} versions of its code")
            if (code := self._next_code(sizes)) is None:
                return None
            self._codes.append(code)
        return code

    def _next_code(self, sizes: tuple[int, ...]) -> Code | None:
        if self._job is not None and not self._job.done() and not waiting.thread.waits:
            waiting.note(waiting.WORKER)
            return None
        try:
            self._verdicts = self._verdicts or verdicts_of(self._checks)
        except waiting.Postponed:
            return None
        path = self._path()
        if self._job is None and not path.exists():
            self._job = workers.submit(self._name, building.build, self._description, sizes, self._verdicts, path)
            return self._next_code(sizes)
        if not waiting.may_stall():
            return None
        waiting.note(waiting.AGAIN)
        with waiting.stall():
            job, self._job = self._job, None
            try:
                if job is not None:
                    job.result()
                return building.loaded(path)
            except building.Lacking as lacking:
                self._checks, self._verdicts = [*self._checks, *lacking.args], None
                return self._next_code(sizes)
            except workers.Died:
                raise
            except Exception as error:
                path.unlink(missing_ok=True)
                reason = str(error) if isinstance(error, workers.Failed) else summary(error)
            say_compiled_in_place(self._name, reason)
            with waiting.insisting():
                return building.compiled_from(self._description, sizes)

    def _path(self) -> Path:
        """Whatever changes the code changes the name, so a file is never read by another release."""
        hardware = [(identity(device), device.index) for device in sorted(self._devices, key=str)]
        releases = inductor.source_hash(), torch.__version__, torch.version.git_version, torch.backends.cudnn.version()
        parts = self._description.key(), self._verdicts, hardware, releases, torch.backends.cpu.get_cpu_capability()
        return Path(cache_dir(), "fusenorm", f"{hashlib.sha256(repr(parts).encode()).hexdigest()}-{len(self._codes)}")


def has_room_for_workers(devices: Iterable[torch.device]) -> bool:
    """Indexing a fake on any GPU but the first starts a CUDA context there, whose memory the model could not use."""
    others = [device for device in devices if device.type == "cuda" and device.index]
    return all(torch.cuda.mem_get_info(device)[0] >= _AMPLE_BYTES for device in others)


def say_compiled_in_place(name: str, reason: str) -> None:
    warnings.warn(f"fusenorm: this call waits for {name} to compile, since a worker cannot: {reason}", stacklevel=2)
