"""Our data set file: an ``.npz`` of ``column_<i>`` arrays, and JSON that says where each belongs.

The JSON is the string array ``parl_algos_dataset``. It has ``version``, and ``fields``: for each
field of ``Experience``, an array's name, or a list (for a tuple) or an object of such.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos._base.checks import check_version
from parl_algos._base.fit import FLAG, SCALAR, fit_array, fit_discount
from parl_algos._base.nest import leaves
from parl_algos._base.types import Nest
from parl_algos.data._columns import checked, common_length, row_specs
from parl_algos.data.experience import Experience
from parl_algos.errors import DamagedFileError, InputError, InputTypeError

HEADER = "parl_algos_dataset"
_VERSION = 1


def is_own(name: str) -> bool:
    """Say whether a file of this format could need the array of this name."""
    return name == HEADER or (name.startswith("column_") and name[7:].isdigit())


def encode(experience: Experience) -> dict[str, Any]:
    """Return the arrays of the file."""
    arrays: dict[str, Any] = {}

    def store(nest: Nest) -> object:
        if isinstance(nest, tuple):
            return [store(part) for part in nest]
        if isinstance(nest, Mapping):
            if not all(isinstance(key, str) for key in nest):
                raise InputTypeError(f"a data set's dict keys must be strings, got {list(nest)}")
            return {key: store(part) for key, part in nest.items()}
        name = f"column_{len(arrays)}"
        arrays[name] = nest
        return name

    fields = store(_checked_rows(experience._asdict())._asdict())
    return {HEADER: np.array(json.dumps({"version": _VERSION, "fields": fields})), **arrays}


def decode(arrays: Mapping[str, Any]) -> Experience:
    """Undo ``encode``."""

    def fetch(node: str | list | dict) -> Nest:
        if isinstance(node, list):
            return tuple(fetch(part) for part in node)
        if isinstance(node, dict):
            return {key: fetch(part) for key, part in node.items()}
        return arrays[node]

    field = HEADER
    try:
        header = json.loads(np.asarray(arrays[HEADER]).item())
        check_version("it", int(header["version"]), _VERSION)
        columns = {}
        for field in Experience._fields:
            columns[field] = fetch(header["fields"][field])
    except InputError:
        raise
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise DamagedFileError(
            f"the column {field!r} is missing or damaged ({error!r}); use another copy"
        ) from error
    return _checked_rows(columns)


def _checked_rows(columns: dict[str, Any]) -> Experience:
    length = common_length(columns, list(columns))

    def as_given(name: str, like: str) -> Any:
        return checked(name, columns[name], length, row_specs(like, columns[like], narrow=False))

    return Experience(
        as_given("obs", "obs"),
        as_given("action", "action"),
        fit_array("reward", columns["reward"], SCALAR, (length,)),
        fit_discount("discount", columns["discount"], (length,)),
        as_given("next_obs", "obs"),
        fit_array("last", columns["last"], FLAG, (length,)),
        as_given("extras", "extras") if leaves(columns["extras"]) else (),
    )
