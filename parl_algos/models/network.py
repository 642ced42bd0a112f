"""Call a stochastic policy's network in one way, whether or not it is recurrent."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import paddle
from paddle import Tensor

from parl_algos._base.nest import Nest, map_nest
from parl_algos.ops import Policy


class PolicyNetwork(Protocol):
    """A model, or an algorithm that stands in front of one."""

    def policy(self, obs: Nest) -> Policy:
        """Return logits, or a mean and a log standard deviation."""

    def value(self, obs: Nest) -> Tensor:
        """Return each observation's value, ``[B]`` or ``[B, 1]``."""

    def policy_and_value(self, obs: Nest, *state: Tensor) -> Any:
        """Return both and, from a recurrent network, the next state."""


class Outputs(NamedTuple):
    """What one pass gives for B rows."""

    policy: Policy
    value: Tensor | None = None
    state: Tensor | None = None


def forward(network: PolicyNetwork, obs: Nest, state: Tensor | None, with_value: bool) -> Outputs:
    """Make one pass. ``state`` is None for a feed-forward network."""
    if state is not None:
        return Outputs(*network.policy_and_value(obs, state))
    if not with_value:
        return Outputs(network.policy(obs))
    if hasattr(network, "policy_and_value"):
        return Outputs(*network.policy_and_value(obs))
    return Outputs(network.policy(obs), network.value(obs))


def unroll(
    network: PolicyNetwork, observations: Sequence[Nest], state: Tensor, continues: Sequence[Tensor]
) -> Outputs:
    """Run a recurrent network along B sequences of T steps, and return ``[T * B, ...]``.

    ``continues[t]`` is float32 ``[B, 1]``: 0 where step t begins an episode, and otherwise 1.
    """
    steps = []
    for obs, goes_on in zip(observations, continues, strict=True):
        outputs = forward(network, obs, state * goes_on, with_value=True)
        steps.append(outputs)
        state = outputs.state
    return join_outputs(steps)


def join_outputs(steps: Sequence[Outputs]) -> Outputs:
    """Join the policies and values of several passes along the batch axis."""
    pairs = [(_with_batch_axis(step.policy), step.value) for step in steps]
    return Outputs(*map_nest(lambda *parts: paddle.concat(parts), *pairs))


def _with_batch_axis(policy: Policy) -> Policy:
    """Give each row its own copy of a deviation that all rows share."""
    if isinstance(policy, Tensor):
        return policy
    output, log_std = policy
    size = log_std.shape[-1] if log_std.ndim else 1
    return output, log_std.expand([output.shape[0], size])
