"""Call any network in one way: what it says of itself, one pass, and the one unroll."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.attributes import declared
from parl_algos._base.nest import Nest, map_nest
from parl_algos.ops import Policy
from parl_algos.ops.private_api import to_tensor

UNROLLED = "a recurrent network is unrolled anew for each batch"
"""Why no loss of such a network is traced."""

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")


class Traits(NamedTuple):
    """The attributes by which a network may say what it takes and gives, and their defaults."""

    state_size: int = 0
    """The width of its recurrent state."""
    accepts_uint8: bool = False
    gives_log_std: bool = False
    """Whether the second of its policy's pair is never PARL's plain deviation."""
    image_parts: Collection[int] | None = None
    """The positions of the observation's leaves that its encoder scales as images."""
    state_image_parts: Collection[int] | None = None
    """The same for a team's global state."""
    critic_only: Sequence[str] = ()
    """The keys of the observation that its policy does without."""


def traits_of(model: paddle.nn.Layer) -> Traits:
    """Return what ``model`` says of itself. It may be any Paddle layer."""
    return declared(model, Traits)


def parameters_of(*layers: paddle.nn.Layer | None) -> list[Tensor]:
    """Return the parameters of several layers, of which a network may lack some."""
    return [each for layer in layers if layer is not None for each in layer.parameters()]


class PolicyNetwork(Protocol):
    """A model, or an algorithm that stands in front of one."""

    def policy(self, obs: Nest) -> Policy:
        """Return logits, or a mean and a log standard deviation."""

    def value(self, obs: Nest, *global_state: Nest) -> Tensor:
        """Return each observation's value, ``[B]`` or ``[B, 1]``; for a team, ``[B, agents]``."""

    def policy_and_value(self, obs: Nest, *states: Nest) -> Any:
        """Return both and, from a recurrent network, the next state."""


class Outputs(NamedTuple):
    """What one pass gives for B rows."""

    policy: Policy
    value: Tensor | None = None
    state: Tensor | None = None


def forward(
    network: PolicyNetwork,
    obs: Nest,
    state: Tensor | None,
    with_value: bool,
    global_state: Nest | None = None,
) -> Outputs:
    """Make one pass. ``state`` is a recurrent network's, and ``global_state`` a team's."""
    for_critic = () if global_state is None else (global_state,)
    if state is not None:
        return Outputs(*network.policy_and_value(obs, state, *for_critic))
    if not with_value:
        return Outputs(network.policy(obs))
    if not for_critic and hasattr(network, "policy_and_value"):
        return Outputs(*network.policy_and_value(obs))
    return Outputs(network.policy(obs), network.value(obs, *for_critic))


def unroll(
    step: Callable[[_Input, Tensor], tuple[_Output, Tensor]],
    inputs: Sequence[_Input],
    state: Tensor,
    first: np.ndarray | None = None,
    stored: np.ndarray | None = None,
) -> tuple[list[_Output], list[Tensor]]:
    """Run a recurrent network along B sequences of T steps.

    Args:
        step: Maps one step's input and the state to an output and the next state.
        inputs: One for each step.
        state: The state before the first step, ``[B, state_size]``.
        first: Bool ``[T, B]``: where a step does not follow the one before it.
        stored: Float32 ``[T, B, state_size]``: the states to go on from there. By default zeros.

    Returns:
        Each step's output, and the state after each step.
    """
    outputs = []
    states = []
    for t, its_input in enumerate(inputs):
        if first is not None and first[t].any():
            restarts = first[t, :, None].astype(np.float32)
            state = state * to_tensor(1 - restarts, state.place)
            if stored is not None and stored[t, first[t]].any():
                state = state + to_tensor(restarts * stored[t], state.place)
        output, state = step(its_input, state)
        outputs.append(output)
        states.append(state)
    return outputs, states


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
