"""From a run's folder back to its agent."""

from parl_algos._base.atomic import StrPath
from parl_algos._paddle.device import resolve_device, use_device
from parl_algos._paddle.modes import training_modes
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import name_algorithm
from parl_algos._runs.config import Config
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.policies import attach_run, read_policy
from parl_algos.agents import PolicyAgent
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

    Raises:
        InputError: The folder holds no such checkpoint, or the model is missing or does not fit.
    """
    policy = read_policy(run_dir, checkpoint)
    name = None if algo is None else name_algorithm(algo)
    where = policy.path if policy.run_dir is None else RunFolder(policy.run_dir).config
    config = Config.parse(policy.config, where, name)
    check_model_named(config.model, model, f"the run in {policy.path}")
    with training_modes(), use_device(resolve_device(device)):
        agent = build_agent(config.recipe, model, *policy.spaces)
        policy.load_into(agent)
    attach_run(agent, policy.run_dir, policy.config)
    return agent
