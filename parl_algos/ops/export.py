"""Write a function of tensors as a Paddle inference model or as ONNX."""

import contextlib
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import paddle

from parl_algos._base.checks import require
from parl_algos._base.files import StrPath, atomic_path, check_output
from parl_algos._base.messages import silenced
from parl_algos.errors import InputError, MissingPackageError
from parl_algos.ops.private_api import buffer_table, program_lock

Inputs = Mapping[str, tuple[Sequence[int | None], str]]
"""Each input's shape, with None for a free axis, and its dtype, by name."""

_SUFFIXES = (".json", ".pdmodel", ".pdiparams")  # Paddle 2 calls its graph .pdmodel.
_PYTHON, _PADDLE_2 = sys.version_info[:2], paddle.__version__.startswith("2.")
_Traced = paddle.static.Variable if _PADDLE_2 else paddle.pir.Value
# The default optimize_tool installs packages by itself.
_CONVERT = """
import onnx, paddle2onnx
paddle2onnx.export("model.json", "model.pdiparams", "model.onnx", 17, optimize_tool="None")

# Constants that nothing reads, such as a critic's weights, would each draw a warning at loading.
model = onnx.load("model.onnx")
graph = model.graph
if not any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
    read = {name for node in graph.node for name in node.input} | {o.name for o in graph.output}
    kept = [node for node in graph.node if node.op_type != "Constant" or node.output[0] in read]
    del graph.node[:]
    graph.node.extend(kept)
    onnx.save(model, "model.onnx")
"""


def save_paddle_model(
    model: paddle.nn.Layer,
    function: Callable[..., Any],
    inputs: Inputs,
    prefix: StrPath,
    outputs: Sequence[str] = (),
) -> list[Path]:
    """Write ``function``, which runs ``model``, and return the graph's and the weights' paths."""
    stem = check_output("the prefix", prefix)
    stem = stem.with_suffix("") if stem.suffix in _SUFFIXES else stem
    targets = {suffix: check_output("the model", f"{stem}{suffix}") for suffix in _SUFFIXES}
    if targets[".json"].exists() and not _is_graph(targets[".json"]):
        raise InputError(
            f"{targets['.json']} exists and is not a Paddle model; choose another prefix"
        )
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        files = _trace(model, function, inputs, outputs, Path(folder))
        for file in files:  # All are whole before the first replaces an older one.
            shutil.copyfile(file, stack.enter_context(atomic_path(targets[file.suffix])))
    return [targets[file.suffix] for file in files]


def save_onnx_model(
    model: paddle.nn.Layer,
    function: Callable[..., Any],
    inputs: Inputs,
    path: StrPath,
    outputs: Sequence[str] = (),
) -> list[Path]:
    """As :func:`save_paddle_model`, but write one ONNX file."""
    target = check_output("out", path)
    _check_converter()
    with tempfile.TemporaryDirectory() as folder:
        graph = _trace(model, function, inputs, outputs, Path(folder))[0]
        # In another process: paddle2onnx aborts on an operation that it does not know.
        done = subprocess.run(
            [sys.executable, "-W", "ignore", "-c", _CONVERT], cwd=folder, capture_output=True
        )
        converted = graph.with_suffix(".onnx")
        if done.returncode or not converted.exists() or not converted.stat().st_size:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            log = (done.stdout + done.stderr).decode(errors="replace")
            raise InputError(
                f"paddle2onnx cannot convert {type(model).__name__} (exit code {done.returncode}: "
                f"{last_line:.300}); use the paddle format"
            ) from RuntimeError(f"paddle2onnx wrote:\n{log}")
        with atomic_path(target) as scratch:
            shutil.copyfile(converted, scratch)
    return [target]


def _check_converter() -> None:
    if _PYTHON >= (3, 13) and importlib.util.find_spec("paddle2onnx") is None:
        raise MissingPackageError(
            "ONNX export needs paddle2onnx, which does not exist for Python 3.13 and later. "
            "Export the run under Python 3.10 to 3.12, or use the paddle format."
        )
    if _PADDLE_2:
        raise MissingPackageError(
            f"ONNX export needs Paddle 3, got {paddle.__version__}. Export the run where "
            "paddlepaddle is installed, or use the paddle format."
        )
    with silenced():
        require("paddle2onnx", "onnx", "ONNX export")


def _is_graph(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"magic":"pir"' in file.read(200)


def _trace(
    model: paddle.nn.Layer,
    function: Callable[..., Any],
    inputs: Inputs,
    outputs: Sequence[str],
    folder: Path,
) -> list[Path]:
    """Save the graph and the weights in ``folder``, and return those files."""
    specs = [
        paddle.static.InputSpec(list(shape), dtype, name) for name, (shape, dtype) in inputs.items()
    ]
    with program_lock(), _eval_mode(model), silenced(), _plain_attributes():
        try:
            # Running the code as it is takes a moment, and needs no source file.
            with _free_axes_as_tensors():
                _save(_Plain(model, function), specs, folder)
        except OSError:
            raise
        except Exception as error:
            try:  # Only Paddle's rewriting of the source can branch on a tensor's value.
                _save(_Rewritten(model, function), specs, folder)
            except Exception:
                reason = " ".join(str(error).strip().rpartition("\n\n")[2].split())
                raise InputError(
                    f"{type(model).__name__} cannot be exported ({reason:.300}). It must compute "
                    "with Paddle operations only, without .numpy() or .item()."
                ) from error
    files = [folder / f"model{suffix}" for suffix in _SUFFIXES]
    if files[0].exists():
        graph = files[0].read_text(encoding="utf-8")
        for i, name in enumerate(outputs):  # jit.save has no way to name an output.
            graph = graph.replace(f'"fetch_name_{i}"', json.dumps(name))
        files[0].write_text(graph, encoding="utf-8")
    return [file for file in files if file.exists()]


class _Rewritten(paddle.nn.Layer):
    def __init__(self, model: paddle.nn.Layer, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, tensors: list[Any]) -> Any:
        return self.function(*tensors)


class _Plain(_Rewritten):
    @paddle.jit.not_to_static
    def forward(self, tensors: list[Any]) -> Any:
        return self.function(*tensors)


def _save(layer: paddle.nn.Layer, specs: list[Any], folder: Path) -> None:
    paddle.jit.to_static(layer, input_spec=[specs], full_graph=True)
    used = layer.forward.concrete_program.parameters
    # jit.save finds only the layer's own tensors, and a network may also read a global one.
    known = {tensor.name for tensor in layer.to_static_state_dict().values()}
    for i, tensor in enumerate(used[0] if used and isinstance(used[0], list) else used):
        if tensor.name not in known:
            layer.register_buffer(f"constant_{i}", tensor, persistable=False)
    try:
        paddle.jit.save(layer, str(folder / "model"))
    except ValueError:  # Pruning refuses an input that the network does not read.
        paddle.jit.save(layer, str(folder / "model"), skip_prune_program=True)


def _free_axes_as_tensors() -> contextlib.AbstractContextManager[Any]:
    """Give the user's code a tensor for ``x.shape[0]``. A trace would freeze Paddle's -1 there."""
    original = vars(_Traced)["shape"]

    def shape(tensor: paddle.Tensor) -> list[int | paddle.Tensor]:
        sizes = original.__get__(tensor)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.partition(".")[0] in ("paddle", "parl_algos"):
            return sizes
        return [paddle.shape(tensor)[i] if size < 0 else size for i, size in enumerate(sizes)]

    return mock.patch.object(_Traced, "shape", property(shape, original.fset))


def _plain_attributes() -> contextlib.AbstractContextManager[Any]:
    """Let ``self.x = tensor`` mean what it says. Paddle would go on reading the old ``self.x``."""
    original = paddle.nn.Layer.__setattr__

    def assign(layer: paddle.nn.Layer, name: str, value: object) -> None:
        if isinstance(value, _Traced):
            vars(layer)[name] = value
        else:
            original(layer, name, value)

    return mock.patch.object(paddle.nn.Layer, "__setattr__", assign)


@contextlib.contextmanager
def _eval_mode(model: paddle.nn.Layer) -> Iterator[None]:
    """Switch to eval mode, then put back each layer's mode and whatever tracing left on it."""
    layers = model.sublayers(include_self=True)
    before = [(dict(vars(layer)), dict(buffer_table(layer))) for layer in layers]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer, (attributes, buffers) in zip(layers, before, strict=True):
            for now, then in ((vars(layer), attributes), (buffer_table(layer), buffers)):
                now.clear()
                now.update(then)
