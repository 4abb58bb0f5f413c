"""The stored form of a suite's results. docs/benchmarks.md describes it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FORMAT = 1
Results = dict[str, Any]

_NUMBER = (int, float)
_TIMES = ("us", "ms", "host_us", "group_norm_us")
_MODEL = ("ms", "glue_ms", "peak_mb", "differing")
UNTIL_FULL_SPEED = "first_call_s", "longest_stall_s", "stalls_s", "full_speed_s"
_MEASURES = {"ops": ("us", "differing"), "sweep": ("us", "differing"), "models": _MODEL, "vae": _MODEL}
_UNMEASURED = {"differing": {"copy", "eager"}, "error": {"copy"}}  # the runs that are timed and need no entry there
_PLAIN_VALUES: dict[str, dict[str, Any]] = {
    "sweep": dict.fromkeys(("bytes", "rows", "width", "extra_bytes"), _NUMBER)
    | {"series": str, "usual_rows": (int, type(None))},
    "vae": {"output_mb": _NUMBER},
}
_OVERALL = {"host_us": ("norm_modulate", "F.rms_norm"), "group_norm_us": ("read", "statistics", "last pass")}


def load(path: Path) -> list[Results]:
    """The results in a file, or in a folder's JSON files. Raises `OSError` or `ValueError` if there are none."""
    if not path.is_dir():
        return _read(path)
    if not (files := sorted(path.glob("*.json"))):
        raise ValueError(f"{path} holds no JSON file")
    return [results for file in files for results in _read(file)]


def _read(file: Path) -> list[Results]:
    try:
        content = json.loads(file.read_bytes())
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{file} is not JSON: {error}") from error
    suites = content if isinstance(content, list) else [content]
    for results in suites:
        if not isinstance(results, dict) or not results.keys() >= {"format", "suite", "environment", "cases"}:
            raise ValueError(f"{file} does not hold the results of `fusenorm bench`")
        if type(results["format"]) is not int:
            raise ValueError(f"{file}: format must be a whole number, not {json.dumps(results['format'])}")
        if results["format"] != FORMAT:
            raise ValueError(f"{file} has format {results['format']}, and this release reads format {FORMAT}")
        _check(results, str(file))
    return suites


def _check(results: Results, where: str) -> None:
    """That all which the tables and plots read is there. Keys that they do not know are left alone."""
    suite = _get(results, "suite", str, where)
    environment = _get(results, "environment", dict, where)
    _get(environment, "device", str, f"{where}: environment", optional=not results["cases"])
    _get(results, "failures", dict, where, optional=True)
    for key, names in _OVERALL.items():
        if results.get(key):
            _check_measure(results, key, names, where)
    for number, case in enumerate(_get(results, "cases", list, where), 1):
        _check_case(suite, case, f"{where}: case {_get(case, 'case', str, f'{where}: case {number}')!r}")


def _check_case(suite: str, case: Results, where: str) -> None:
    for key, kind in {"path": str, **_PLAIN_VALUES.get(suite, {})}.items():
        _get(case, key, kind, where)
    for key in ("skipped", "reasons"):
        _get(case, key, dict, where, optional=True)
    for key in ("first_call_s", "differing"):
        if key in case:
            _check_measure(case, key, (), where)
    for key in UNTIL_FULL_SPEED if "full_speed_s" in case else ():
        _check_measure(case, key, ["exact"], where)
    training = ["ms", "peak_mb", "loss", *case.keys() & {"differing"}] if "ms" in case else ["us", "error"]
    if measures := training if suite == "training" else _MEASURES.get(suite):
        times, *others = measures
        _check_measure(case, times, ["eager", "fusenorm", *["copy"] * (times == "us")], where)
        for key in others:
            _check_measure(case, key, case[times].keys() - _UNMEASURED.get(key, ()), where)


def _check_measure(holder: Results, key: str, names: Iterable[str], where: str) -> None:
    measure = _get(holder, key, dict, where)
    for name in sorted({*names, *measure}):
        value = _get(measure, name, _NUMBER, f"{where}: {key}")
        if key in _TIMES and not 0 < value < math.inf:
            raise ValueError(f"{where}: {key} has {value} for {name!r}, which is not a time")


def _get(holder: Any, key: str, kind: Any, where: str, optional: bool = False) -> Any:
    if not isinstance(holder, dict) or not (optional or key in holder):
        raise ValueError(f"{where} has no {key!r}")
    if key in holder and not isinstance(holder[key], kind):
        wanted = {str: "a string", dict: "an object", list: "a list"}.get(kind, "a number")
        raise ValueError(f"{where} has {json.dumps(holder[key])[:40]} for {key!r}, where {wanted} belongs")
    return holder.get(key)
