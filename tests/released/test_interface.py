"""What a release's manual shows is still there, or the changelog names it with its upgrade step."""

import importlib
import json
import re
from pathlib import Path

import pytest

from parl_algos.cli.parser import build_parser
from tests.released.interface import REQUIRED, describe, flags

RECORDS = sorted(Path(__file__).parent.glob("interface-*.jsonl"))
ROWS = [json.loads(line) for record in RECORDS for line in record.read_text().splitlines()]
MODULES = [(name, content) for section, name, content in ROWS if section == "modules"]
COMMANDS = [(name, content) for section, name, content in ROWS if section == "commands"]
SHOWN = {each for _, names in MODULES for each in names}
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
REMOVED = CHANGELOG.partition("### Removed")[2].partition("\n#")[0]
GONE = {
    word
    for row in re.findall(r"^\| (.*?) \|", REMOVED, re.MULTILINE)
    for word in re.findall(r"\w+", " ".join(re.findall("`(.*?)`", row)))
}
"""The names in the first column of that table."""
# Defaults that were changed on purpose, each named in CHANGELOG.md: the argument, then and now.
# An entry lets through that one change of value, wherever an argument of that name makes it.
CHANGED_DEFAULTS = {
    ("action_masks", "None", "True"),
    ("action_masks", "False", "True"),
    ("any_image_layout", "False", "None"),
    ("gamma", "1.0", "None"),
    ("num_envs", "16", "None"),  # None is 16 too.
}


def broken_calls(then, now):
    """Yield the ways in which a call that fitted ``then`` would not fit ``now``."""
    names = {name for name, _, _ in then}
    was_left_to_subclasses = names == {"self", "args", "kwargs"}
    if was_left_to_subclasses or GONE & names - {name for name, _, _ in now}:
        return
    by_name = {name: (kind, default) for name, kind, default in now}
    kinds = {kind for _, kind, _ in now}
    for position, (name, kind, default) in enumerate(then):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"no longer takes *{name}"
        elif name not in by_name:
            yield f"lost {name}"
        elif kind != "KEYWORD_ONLY" and now[position][:2] != [name, kind]:
            yield f"moved {name}"
        elif (name, default, by_name[name][1]) in CHANGED_DEFAULTS:
            continue
        elif default not in (REQUIRED, by_name[name][1]):
            yield f"changed the default of {name}"
    known = {name for name, _, _ in then}
    for name, kind, default in now:
        if name not in known and default == REQUIRED and not kind.startswith("VAR_"):
            yield f"now requires {name}"


def breaks(path, then, now):
    for fault in broken_calls(then.get("parameters", []), now.get("parameters", [])):
        yield f"{path} {fault}"
    for base in (set(then.get("bases", ())) & SHOWN) - {path, *now.get("bases", ())} - GONE:
        yield f"{path} is no longer a {base}"
    if then.get("fields") != now.get("fields") and path not in GONE:
        yield f"{path} unpacks differently"
    for name, member in then.get("members", {}).items():
        if name in now["members"]:
            yield from breaks(f"{path}.{name}", member, now["members"][name])
        elif name not in GONE:
            yield f"{path} lost {name}"


@pytest.mark.parametrize(("name", "released"), MODULES, ids=[name for name, _ in MODULES])
def test_a_module_keeps_its_names_and_signatures(name, released):
    module = importlib.import_module(name)
    found = [
        fault
        for each, then in released.items()
        if hasattr(module, each) or each not in GONE
        for fault in breaks(each, then, describe(getattr(module, each)))
    ]
    assert found == []


def test_every_command_keeps_its_flags():
    now = flags(build_parser())
    assert len(COMMANDS) > 10
    for command, released in COMMANDS:
        lost = set(released) - set(now[command])
        assert all(f"`{command.split()[-1]} {flag}`" in REMOVED for flag in lost), command


@pytest.mark.parametrize(
    ("now", "fault"),
    [
        (lambda a: 0, "lost b"),
        (lambda b, a=1: 0, "moved a"),
        (lambda a, b=2: 0, "changed the default of b"),
        (lambda a, b=1, *, c: 0, "now requires c"),
    ],
)
def test_the_comparison_sees_a_break(now, fault):
    assert f"f {fault}" in breaks("f", describe(lambda a, b=1: 0), describe(now))
