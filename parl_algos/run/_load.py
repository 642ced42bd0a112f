"""From a run's folder back to its agent."""

from parl_algos._base.atomic import StrPath
from parl_algos._base.restore import load_all_or_nothing
from parl_algos._base.state_files import State
from parl_algos._envs.spaces import space_from_json
from parl_algos._paddle.device import resolve_device, use_device
from parl_algos._paddle.modes import training_modes
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import name_algorithm
from parl_algos._runs.config import Config
from parl_algos._runs.folder import RunFolder
from parl_algos.agents import PolicyAgent
from parl_algos.errors import InputError
from parl_algos.run._build import ModelLike, build_agent, check_model_named


def load(
    run_dir: StrPath,
    model: ModelLike | None = None,
    checkpoint: str = "latest",
    *,
    device: str = "auto",
    algo: str | type[Recipe] | None = None,
) -> PolicyAgent:
    """Return a run's :class:`~parl_algos.agents.PolicyAgent`, without its replay memory.

    No environment is made, and nothing is imported or run because the folder says so.

    Args:
        run_dir: The run's folder.
        model: If the run had a network of the user's own, that again, as ``train`` takes it.
        checkpoint: ``"latest"``, or ``"best"`` for the policy with the highest evaluation.
        device: ``auto``, ``cpu``, ``gpu`` or ``gpu:N``, whatever the run was trained on.
        algo: If the run had an algorithm of the user's own whose module is not imported yet, that
            again, as ``train`` takes it.

    Raises:
        InputError: The folder holds no such checkpoint, or the model is missing or does not fit.
    """
    folder = RunFolder(run_dir)
    state = read_policy(folder, checkpoint)
    config = Config.read(folder.config, None if algo is None else name_algorithm(algo))
    check_model_named(config.model, model, f"the run in {folder.path}")
    with training_modes(), use_device(resolve_device(device)):
        agent = build_agent(config.recipe, model, *map(space_from_json, state["spaces"]))
        load_all_or_nothing(agent, state["agent"], folder.path)
    agent.run_dir = folder.path
    return agent


def read_policy(folder: RunFolder, checkpoint: str) -> State:
    """Return the agent's state and its spaces, leaving any replay memory on disk."""
    if checkpoint not in ("latest", "best"):
        raise InputError(f"checkpoint must be 'latest' or 'best', got {checkpoint!r}")
    folder.check_holds_run()
    return (folder.load_best if checkpoint == "best" else folder.load_latest)(("agent", "spaces"))
