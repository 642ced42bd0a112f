"""The agent of the off-policy actor-critics."""

from typing import Any

from gymnasium import spaces
from paddle import Tensor

from parl_algos.agents.exploration import Noise
from parl_algos.agents.replay import ReplayAgent
from parl_algos.algorithms import OffPolicyAlgorithm, Update
from parl_algos.data import Experience
from parl_algos.ops.heads import is_bounded_box, refusal


class OffPolicyAgent(ReplayAgent):
    """A :class:`ReplayAgent` for DDPG, TD3, SAC or any other continuous actor-critic.

    Args:
        noise: Added to the policy's action when exploring. Without it, the algorithm's own
            ``sample`` explores.
        **options: Those of :class:`ReplayAgent`, as are the other arguments.

    Raises:
        InputError: The actions are not a bounded ``Box``, or a number is out of range.
    """

    def __init__(
        self,
        algorithm: OffPolicyAlgorithm,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        noise: Noise | None = None,
        batch_size: int = 256,
        warmup_steps: int = 1000,
        updates_per_step: float = 1.0,
        n_step: int = 1,
        importance_exponent: float = 0.4,
        **options: Any,
    ) -> None:
        options.setdefault("exploration", noise)
        super().__init__(
            algorithm,
            observation_space,
            action_space,
            batch_size=batch_size,
            warmup_steps=warmup_steps,
            updates_per_step=updates_per_step,
            n_step=n_step,
            importance_exponent=importance_exponent,
            **options,
        )

    @staticmethod
    def check_action_space(space: spaces.Space, algorithm: str) -> None:
        """Raise an ``InputError``, naming ``algorithm``, unless ``space`` is a bounded Box."""
        if not is_bounded_box(space):
            raise refusal(space, algorithm, "continuous actions with finite bounds")

    def _learn_from(self, batch: Experience, weights: Tensor | None) -> Update:
        return self.alg.update(batch, weights)
