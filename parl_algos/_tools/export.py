"""Write a trained policy for deployment."""

from pathlib import Path

from parl_algos._acting.graph import PredictGraph
from parl_algos._base.atomic import StrPath
from parl_algos._base.outputs import check_output
from parl_algos._paddle.tracing import save_onnx_model, save_paddle_model
from parl_algos.agents import PolicyAgent
from parl_algos.errors import InputError, InputTypeError

_WRITERS = {"paddle": save_paddle_model, "onnx": save_onnx_model}


def export(agent: PolicyAgent, out: StrPath, format: str | None = None) -> list[Path]:
    """Write an agent's ``predict``, with its normalisation and action scaling, for deployment.

    The inputs are batches ``[B, ...]`` of any size, named after the observation's leaves
    (``obs``, or ``obs.goal``, ``obs.0`` and so on): uint8 for images, int64 for discrete parts and
    float32 for the rest. The output ``action`` is in the environment's units: int64 for whole
    numbers, and otherwise float32. A recurrent agent also takes ``state`` and gives
    ``next_state``, float32 ``[B, state_size]``, which is zero at an episode's start. Tuple
    and dict actions have an output for each leaf (``action.0``, ``action.move``). An agent that
    was trained with masks also takes ``action_mask``, bool ``[B, mask_size]``.

    Args:
        agent: From ``train`` or ``load``. It is left as it was.
        out: The prefix of Paddle's files, or the ONNX file, which gets ``.onnx`` if it lacks it.
        format: ``"paddle"`` or ``"onnx"``; by default ``"onnx"`` if ``out`` ends in ``.onnx``.

    Returns:
        The files written: Paddle's graph and then its weights, or the ONNX file.

    Raises:
        InputError: The path or format cannot be used, or the network cannot become a graph.
            Earlier files are still there.
        InputTypeError: ``agent`` is not a :class:`~parl_algos.agents.PolicyAgent`.
        MissingPackageError: ONNX needs ``paddle2onnx``, Paddle 3 and Python 3.12 or older.
    """
    if not isinstance(agent, PolicyAgent):
        raise InputTypeError(
            f"agent must come from train or load, got {type(agent).__name__}; for an Agent of "
            "your own, use its save_inference_model"
        )
    path = check_output("out", out)
    named_onnx = path.suffix.lower() == ".onnx"
    if format is None:
        format = "onnx" if named_onnx else "paddle"
    if format not in list(_WRITERS):
        raise InputError(f"format must be 'paddle' or 'onnx', got {format!r}")
    if format == "paddle" and named_onnx:
        raise InputError(f"out ends in .onnx, but the format is paddle; use {path.with_suffix('')}")
    if format == "onnx" and not named_onnx:
        path = Path(f"{path}.onnx")
    graph = PredictGraph(agent.as_actor(), masked=agent.trained_with_masks)
    return _WRITERS[format](agent.alg.model, graph.compute, graph.inputs, path, graph.outputs)
