"""Results files as users save and edit them."""

import copy
import json
from pathlib import Path

import pytest

from fusenorm import cli
from fusenorm.bench import results, tables

ROOT = Path(__file__).parents[2]
OPS = ROOT / "tests" / "stored" / "results-1-ops.json"
FILES = sorted([*OPS.parent.glob("results-*.json"), *ROOT.glob("docs/results/*.json")])


def shown(path, capsys):
    assert cli.main(["bench", "ops", "--from", str(path)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig"])
def test_a_file_from_a_windows_shell_or_editor_reads_like_a_clean_one(encoding, tmp_path, capsys):
    (file := tmp_path / "ops.json").write_text(OPS.read_text(), encoding, newline="\r\n")
    assert shown(file, capsys) == shown(OPS, capsys) != ""


def test_a_missing_number_is_named(tmp_path, capsys):
    content = json.loads(OPS.read_text())
    content["cases"][0]["us"]["fusenorm"] = None
    (file := tmp_path / "ops.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit):
        shown(file, capsys)
    assert f"{content['cases'][0]['case']!r}: us has null for 'fusenorm', where a number" in capsys.readouterr().err


def places(value, path=()):
    entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, inner in entries:
        yield (*path, key)
        yield from places(inner, (*path, key))


@pytest.mark.parametrize("source", FILES, ids=lambda file: file.name)
def test_any_one_damaged_value_gives_a_table_or_a_message(source, tmp_path):
    (whole,), file = results.load(source), tmp_path / "damaged.json"
    whole["cases"] = whole["cases"][:1] + whole["cases"][1:][-1:]
    refused = 0
    for *path, key in places(whole):
        for value in (..., None, "1,5", 0):
            holder = damaged = copy.deepcopy(whole)
            for step in path:
                holder = holder[step]
            holder[key] = value
            if value is ...:
                del holder[key]
            file.write_text(json.dumps(damaged))
            try:
                (loaded,) = results.load(file)
            except ValueError as error:
                refused += 1
                assert str(file) in str(error)
            else:
                if loaded["suite"] == whole["suite"]:  # the command shows only those that it is asked for
                    tables.show(loaded)
    assert refused
