"""``load`` and ``export``: from a run's folder to its agent, and from there to deployment."""

import dataclasses
from pathlib import Path

from parl_algos._base.files import StrPath, check_output
from parl_algos._base.messages import option
from parl_algos.agents import PolicyAgent
from parl_algos.agents.predict_graph import PredictGraph
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models.inputs import EncoderFactory
from parl_algos.ops.device import resolve_device, training_modes, use_device
from parl_algos.ops.export import save_onnx_model, save_paddle_model
from parl_algos.run.build import ModelLike, build_agent, check_model_named, with_imported_encoder
from parl_algos.run.identity import check_same_encoder
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.registry import name_algorithm
from parl_algos.run.store.config import Config
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.policies import attach_run, read_policy, write_policy_file

_FORMATS = ("paddle", "onnx", "safetensors")
_FORMAT_OF_SUFFIX = {
    "onnx": "onnx",
    "safetensors": "safetensors",
    **dict.fromkeys(("json", "pdmodel", "pdiparams"), "paddle"),
}
_WRITERS = {"paddle": save_paddle_model, "onnx": save_onnx_model}


def load(
    run_dir: StrPath,
    model: ModelLike | None = None,
    checkpoint: str = "latest",
    *,
    device: str = "auto",
    algo: str | type[Recipe] | None = None,
    encoder: str | EncoderFactory | None = None,
) -> PolicyAgent:
    """Return a run's :class:`~parl_algos.agents.PolicyAgent`, without its replay memory.

    No environment is made, and nothing is imported or run because a file says so.

    Args:
        run_dir: The run's folder, one of the checkpoints in it, a policy file, or what the ``save``
            of an agent from ``train`` or ``load`` wrote.
        model: If the run had a network of the user's own, that again, as ``train`` takes it.
        checkpoint: ``"latest"``, or ``"best"`` for the policy with the highest evaluation. A file
            holds one policy, which either gives.
        device: ``auto``, ``cpu``, or a device such as ``gpu`` or ``npu:1``, whatever the run was
            trained on.
        algo: If the run had an algorithm of the user's own whose module is not imported yet, that
            again, as ``train`` takes it.
        encoder: If the run had an encoder of the user's own, that again, as ``train`` takes it.

    Raises:
        InputError: The folder holds no such checkpoint, the model is missing or does not fit, or
            the encoder is not the run's.
    """
    policy = read_policy(run_dir, checkpoint)
    name = None if algo is None else name_algorithm(algo)
    where = policy.path if policy.run_dir is None else RunFolder(policy.run_dir).config
    config = Config.parse(policy.config, where, name)
    check_model_named(config.model, model, f"the run in {policy.path}")
    recipe = config.recipe
    if encoder is not None and recipe.encoder is None:
        raise InputError(f"the run in {policy.path} had no encoder; leave out {option('encoder')}")
    if encoder is not None:
        recipe = dataclasses.replace(recipe, **with_imported_encoder({"encoder": encoder}))
        check_same_encoder(policy.config, recipe.encoder, f"the run in {policy.path}")
    with training_modes(), use_device(resolve_device(device)):
        agent = build_agent(recipe, model, *policy.spaces)
        policy.load_into(agent)
    attach_run(agent, policy.run_dir, policy.config)
    return agent


def export(agent: PolicyAgent, out: StrPath, format: str | None = None) -> list[Path]:
    """Write an agent's ``predict``, with its normalisation and action scaling, for deployment.

    A policy file, ``.safetensors``, is for those who have parl-algos: ``load``, ``init_from`` and
    the commands take it in the place of a run. The other formats are graphs.

    A graph's inputs are batches ``[B, ...]`` of any size, named after the observation's leaves
    (``obs``, or ``obs.goal``, ``obs.0`` and so on): uint8 for images, int64 for discrete parts and
    float32 for the rest, or float64 where float32 cannot tell a part's readings apart.
    The output ``action`` is in the environment's units: int64 for whole
    numbers, and otherwise float32. A recurrent agent also takes ``state`` and gives
    ``next_state``, float32 ``[B, state_size]``, which is zero at an episode's start. Tuple
    and dict actions have an output for each leaf (``action.0``, ``action.move``). An agent that
    was trained with masks also takes ``action_mask``, bool ``[B, mask_size]``.

    A network of the user's own is run once on symbolic tensors. A branch on a tensor's value or on
    the batch size exports only if it is defined in a file. ONNX has opset 17, or a later one if an
    operation needs it. Paddle 2.6 writes ``.pdmodel`` in the place of ``.json``, and names the
    outputs itself.

    Args:
        agent: From ``train`` or ``load``. It is left as it was.
        out: The prefix of Paddle's files; or the one file, which gets its suffix if it lacks it.
        format: ``"paddle"``, ``"onnx"`` or ``"safetensors"``. By default the suffix of ``out``
            decides, and any other is Paddle's.

    Returns:
        The files written: Paddle's graph and then its weights, or the one file.

    Raises:
        InputError: The path or format cannot be used, the two disagree, or the network cannot
            become a graph. Earlier files are still there.
        InputTypeError: ``agent`` is not a :class:`~parl_algos.agents.PolicyAgent`.
        MissingPackageError: ONNX needs ``paddle2onnx``, Paddle 3 and Python 3.12 or older.
    """
    if not isinstance(agent, PolicyAgent):
        raise InputTypeError(
            f"agent must come from train or load, got {type(agent).__name__}; for an Agent of "
            "your own, use its save_inference_model"
        )
    path = check_output("out", out)
    suffix = path.suffix.lower().removeprefix(".")
    if format is None:
        format = _FORMAT_OF_SUFFIX.get(suffix, "paddle")
    if format not in _FORMATS:
        raise InputError(f"format must be 'paddle', 'onnx' or 'safetensors', got {format!r}")
    if _FORMAT_OF_SUFFIX.get(suffix, format) != format:
        raise InputError(
            f"out ends in .{suffix}, which is for {_FORMAT_OF_SUFFIX[suffix]}, but the format is "
            f"{format}. Leave out {option('format')}, or use {path.with_suffix('')}"
        )
    if format not in ("paddle", suffix):
        path = Path(f"{path}.{format}")
    if format == "safetensors":
        write_policy_file(agent, path)
        return [path]
    graph = PredictGraph(agent.as_actor(), masked=agent.trained_with_masks)
    return _WRITERS[format](agent.alg.model, graph.compute, graph.inputs, path, graph.outputs)
