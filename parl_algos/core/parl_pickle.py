"""Read the weights in a PARL ``.ckpt``, which is a pickle, without running anything in it.

Not even NumPy is called on the file's say: each name that the file may use stands for an inert
record, and arrays are built from those records afterwards, out of checked parts.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from parl_algos._base.files import StrPath
from parl_algos.errors import DamagedFileError, InputError

_NAMES = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    *((f"numpy.{core}.multiarray", "_reconstruct") for core in ("core", "_core")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
    # Protocol 2 has no bytes, and spells them with these.
    ("_codecs", "encode"),
    ("__builtin__", "bytes"),
}
_PARAMETER_NAMES = "StructuredToParameterName@@"
_SPLIT_ARRAYS = "UnpackBigParamInfor@@"


def is_pickle(path: StrPath) -> bool:
    """Say whether ``path`` is a file that begins as Paddle's pickles do."""
    if not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        head = file.read(9)
    # A safetensors file starts with the length of its header, which can look like a pickle's mark.
    return head[:2] in (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5") and head[4:] != b"\0\0\0\0{"


def load_parl_weights(path: StrPath) -> dict[str, np.ndarray]:
    """Return each parameter's array by its name in the model.

    Raises:
        InputError: There is no such file.
        DamagedFileError: It is cut off, or holds anything but a dict of numeric arrays.
    """
    if not Path(path).is_file():
        raise InputError(f"there is no file of weights at {path}; check the path")
    with open(path, "rb") as file:
        try:
            return _weights(_Unpickler(file, encoding="latin1").load())
        except Exception as error:  # A damaged pickle can raise almost anything.
            raise DamagedFileError(
                f"{path} was refused, and nothing in it was run: {error or repr(error)}. It must "
                "be a whole file of a model's weights, as PARL's Agent.save writes"
            ) from error


class _Record:
    """A name that the file mentions, or a call of it, that is recorded and never made."""

    __slots__ = ("arguments", "name", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] = ()) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = None

    def __call__(self, *arguments: object) -> "_Record":
        return _Record(self.name, arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *pairs: _Table(*pairs)
        if module in ("builtins", "__builtin__") and name == "tuple":
            return lambda items: tuple(items)
        if (module, name) not in _NAMES:
            raise ValueError(f"it names {module}.{name}, which is no array or plain container")
        return _Record(name)


class _Table(dict):
    def __setstate__(self, state: object) -> None:
        """Drop an OrderedDict's attributes."""


def _weights(saved: object) -> dict[str, np.ndarray]:
    if not isinstance(saved, dict):
        raise ValueError("it holds no dict")
    saved.pop(_PARAMETER_NAMES, None)
    split = saved.pop(_SPLIT_ARRAYS, {})
    weights = {name: _array(name, value) for name, value in saved.items()}
    for name, parts in split.items():
        flat = np.concatenate([weights.pop(part) for part in parts["slices"]])
        weights[name] = flat.reshape(parts["OriginShape"])
    return weights


def _array(name: object, value: object) -> np.ndarray:
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        value = value[1]  # Paddle's other spelling of a tensor: (generated name, array).
    if not isinstance(name, str) or not isinstance(value, _Record):
        raise ValueError(f"its entry {name!r:.80} is not a named array")
    if value.name == "_reconstruct":
        _, shape, dtype, fortran, data = value.state
    elif value.name == "_frombuffer":
        data, dtype, shape, order = value.arguments
        fortran = order == "F"
    else:
        raise ValueError(f"its entry {name!r:.80} is not a named array")
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not re.fullmatch(r"[<>|=][biuf][1248]", byte_order + code):
        raise ValueError(f"its entry {name!r} has the dtype {code!r:.20}, not one of numbers")
    flat = np.frombuffer(_bytes(data), byte_order + code)
    return flat.reshape(shape, order="F" if fortran else "C").astype(code, order="C")


def _bytes(data: _Record | str | bytes | bytearray) -> bytes | bytearray:
    if isinstance(data, _Record):
        data = data.arguments[0] if data.arguments else b""
    return data.encode("latin1") if isinstance(data, str) else data
