"""Which ready algorithms take an action space, for the error of one that does not."""

from gymnasium import spaces

from parl_algos._acting.heads import action_head
from parl_algos._envs.scaling import ActionScaler
from parl_algos.errors import InputError


def is_bounded_box(space: spaces.Space) -> bool:
    """Say whether ``space`` is one ``Box`` with finite bounds."""
    return isinstance(space, spaces.Box) and ActionScaler(space).bounded


def refusal(space: spaces.Space, algorithm: str, needs: str) -> InputError:
    """Return the error of an ``algorithm`` that ``needs`` another kind of action space."""
    action_head(space)  # A space that no algorithm takes gets that error, and no advice.
    others = "a2c, ppo or reinforce"
    if isinstance(space, spaces.Discrete):
        others = "a2c, dqn, ppo or reinforce"
    elif is_bounded_box(space):
        others = "td3, sac, ddpg or ppo"
    return InputError(
        f"{algorithm} needs {needs}, but the action space is {space}. Use {others}, which take it."
    )
