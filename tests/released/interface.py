"""Describe the names, signatures and flags that the manual's reference shows, and no others.

``python -m tests.released.interface FILE`` records a release. A record is never written again.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

REFERENCE = Path(__file__).parents[2] / "docs" / "reference"
REQUIRED = "<required>"


def shown_modules():
    pages = "".join(page.read_text() for page in sorted(REFERENCE.glob("*.md")))
    return [importlib.import_module(name) for name in re.findall(r"automodule:: (\S+)", pages)]


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("parl_algos")


def parameters(function):
    """Return ``[name, kind, default]`` for each parameter."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = REQUIRED if parameter.default is parameter.empty else repr(parameter.default)
        described.append([parameter.name, parameter.kind.name, default.partition(" at 0x")[0]])
    return described


def describe(value):
    if inspect.isclass(value):
        return describe_class(value)
    return {"parameters": parameters(value)} if inspect.isroutine(value) else {}


def describe_class(kind):
    ours = [base for base in kind.__mro__ if is_ours(base)]
    names = {name for base in ours for name in vars(base)}
    names = {name for name in names if not name.startswith("_") or name in ("__init__", "__call__")}
    if dataclasses.is_dataclass(kind):  # Settings are keywords, and their defaults may improve.
        names.discard("__init__")
    members = {name: getattr(kind, name) for name in sorted(names)}
    return {
        "bases": [base.__name__ for base in kind.__mro__],
        "fields": list(getattr(kind, "_fields", ())),
        "members": {
            name: {"parameters": parameters(member)} if inspect.isfunction(member) else {}
            for name, member in members.items()
        },
    }


def flags(parser, command="parl-algos"):
    """Return the arguments of each command."""
    found = {command: []}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                found |= flags(child, f"{command} {name}")
        else:
            found[command] += action.option_strings or [action.dest]
    return found


def record():
    from parl_algos.cli.parser import build_parser

    names = {
        module.__name__: {name: describe(getattr(module, name)) for name in module.__all__}
        for module in shown_modules()
    }
    return {"modules": names, "commands": flags(build_parser())}


if __name__ == "__main__":
    parts = record()
    lines = [
        json.dumps([section, name, content])
        for section in parts
        for name, content in parts[section].items()
    ]
    Path(sys.argv[1]).write_text("\n".join(lines) + "\n")
