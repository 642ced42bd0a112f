"""Actors: an observation, a state and a mask go in, and a ``PolicyStep`` comes out."""

import abc
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, DTypeLike
from paddle import Tensor

from parl_algos._base.nest import Nest, State, leaves, named_leaves, pack
from parl_algos.agents.exploration import Exploration
from parl_algos.agents.observations import Observations, check_names_differ
from parl_algos.core import Algorithm
from parl_algos.data import PolicyStep
from parl_algos.errors import InputError
from parl_algos.models.network import Outputs, PolicyNetwork, forward
from parl_algos.ops.device import Place, computing_on, has_accelerator
from parl_algos.ops.heads import ActionHead
from parl_algos.ops.private_api import to_tensor
from parl_algos.ops.tensors import read, read_along, remember, to_host

_LOCKS: "weakref.WeakKeyDictionary[paddle.nn.Layer, threading.RLock]" = weakref.WeakKeyDictionary()

if hasattr(os, "register_at_fork"):  # The thread that holds a lock does not exist in the child.
    os.register_at_fork(after_in_child=_LOCKS.clear)


def mode_lock(model: paddle.nn.Layer) -> "threading.RLock":
    """Return the model's lock. It is kept apart from the model, which can thus still be copied."""
    return _LOCKS.get(model) or _LOCKS.setdefault(model, threading.RLock())


class Actor(abc.ABC):
    """An agent's acting half. It never learns; collectors, ``predict`` and exports all use it.

    :meth:`PolicyAgent.as_actor` returns an agent's own.

    Attributes:
        head: The :class:`ActionHead` of the action space.
        state_size: The width of a recurrent policy's state, and 0 for any other policy.
    """

    state_size = 0

    def __init__(
        self, model: paddle.nn.Layer, observations: Observations, head: ActionHead
    ) -> None:
        self.head, self.observations = head, observations
        self._first_parameter = next(iter(model.parameters()), None)
        self._layers = model.sublayers(include_self=True)

    @property
    def place(self) -> "Place | None":
        """Where the model's weights are, or None if it has none."""
        return None if self._first_parameter is None else self._first_parameter.place

    def step(
        self,
        obs: Nest,
        state: Tensor | None = None,
        mask: np.ndarray | None = None,
        rng: np.random.Generator | None = None,
    ) -> PolicyStep:
        """Choose an action for each of a batch of observations, in eval mode.

        Args:
            obs: Arrays ``[B, ...]``, as the environment gives them.
            state: A recurrent policy's, float32 ``[B, state_size]``. None is all zeros.
            mask: Bool ``[B, mask_size]``. None leaves every action legal.
            rng: Explore with this generator. None takes the best action.

        Returns:
            The action, as arrays in the policy's units; the next state, which is None for a
            feed-forward policy; and in ``info`` the extras that the agent declared.
        """
        if state is None and self.state_size:
            state = self.initial_state(self.observations.count(obs))
        with self.inference():
            inputs = self.tensors(obs)
            if rng is not None:
                return self._explore(inputs, state, mask, rng)
            outputs = self._forward(inputs, state)
            action = self._best_action(outputs, self._mask_tensor(mask))
        return PolicyStep(_as_arrays(action), outputs.state, {})

    def initial_state(self, count: int) -> Tensor:
        """Return the state at an episode's start: float32 zeros ``[count, state_size]``."""
        return self.tensor(np.zeros((count, self.state_size)))

    def tensors(self, obs: Nest) -> Nest:
        """Turn a batch of observations into the model's input: cast, normalised, on its device."""
        return self.observations.tensors(obs, self.place)

    def tensor(self, array: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
        """Copy an array to the model's device."""
        values = np.asarray(array, dtype)
        tensor = to_tensor(values, self.place)
        if values.dtype == np.int64:  # Checks of an action's range would read it back.
            remember(tensor, values)
        return tensor

    def measure(self, obs: Nest) -> None:
        """Add a batch of observations to the running statistics, if any are normalised."""
        self.observations.measure(obs)

    def end_episodes(self, last: np.ndarray, first_copy: int = 0) -> None:  # noqa: B027
        """Restart the exploration of the copies where the bool ``last``, ``[N]``, is true."""

    def exploration_state(self) -> State:
        """Return what the next exploring action depends on, besides weights and the generator."""
        return {}

    def load_exploration_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore what :meth:`exploration_state` returned."""

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """Run the model in eval mode and without gradients inside the block."""
        with self.exclusive():
            # Layer.eval takes longer than a small network's whole pass.
            training = [vars(layer) for layer in self._layers if layer.training]
            try:
                for attributes in training:
                    attributes["training"] = False
                with paddle.no_grad():
                    yield
            finally:
                for attributes in training:
                    attributes["training"] = True

    def exclusive(self) -> contextlib.AbstractContextManager[object]:
        """Make other threads wait with :meth:`inference` until the block ends.

        Inside it, a model's accelerator is Paddle's default device.
        """
        lock = mode_lock(self._layers[0])
        return self._holding_on_device(lock) if has_accelerator() else lock

    @contextlib.contextmanager
    def _holding_on_device(self, lock: contextlib.AbstractContextManager[object]) -> Iterator[None]:
        with lock, computing_on(self.place):
            yield

    def _mask_tensor(self, mask: np.ndarray | None) -> Tensor | None:
        return None if mask is None else self.tensor(mask, np.bool_)

    @abc.abstractmethod
    def _forward(self, obs: Nest, state: Tensor | None) -> Outputs:
        """Run as much of the network as the best action needs."""

    @abc.abstractmethod
    def _best_action(self, outputs: Outputs, mask: Tensor | None) -> Nest:
        """Return the best action in the policy's units, by tensor operations only."""

    @abc.abstractmethod
    def _explore(
        self, obs: Nest, state: Tensor | None, mask: np.ndarray | None, rng: np.random.Generator
    ) -> PolicyStep: ...


class SamplingActor(Actor):
    """Acts by the distribution that a network's policy stands for.

    Attributes:
        extras: Which of ``log_prob`` and ``value`` an exploring step reports.
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        observations: Observations,
        head: ActionHead,
        network: PolicyNetwork,
    ) -> None:
        super().__init__(model, observations, head)
        self.network = network
        self.state_size = int(getattr(model, "state_size", 0))
        self.extras: tuple[str, ...] = ()

    def draw(
        self,
        outputs: Outputs,
        state: Tensor | None,
        mask: np.ndarray | None,
        rng: np.random.Generator,
    ) -> PolicyStep:
        """Sample from the outputs of a pass that began in ``state``."""
        policy = tuple(outputs.policy) if isinstance(outputs.policy, list) else outputs.policy
        if state is not None:  # A rollout keeps both states.
            read_along(leaves(policy)[0], [state, outputs.state])
        distribution = self.head.distribution(to_host(policy), _mask_on_host(mask))
        action, info = distribution.sample(rng), {}
        if "log_prob" in self.extras:
            info["log_prob"] = distribution.log_prob(action).numpy()
        if "value" in self.extras and outputs.value is not None:
            info["value"] = outputs.value.numpy().ravel()
        return PolicyStep(action, outputs.state, info)

    def _forward(self, obs: Nest, state: Tensor | None) -> Outputs:
        return forward(self.network, obs, state, with_value=False)

    def _best_action(self, outputs: Outputs, mask: Tensor | None) -> Nest:
        return self.head.distribution(outputs.policy, mask).mode()

    def _explore(
        self, obs: Nest, state: Tensor | None, mask: np.ndarray | None, rng: np.random.Generator
    ) -> PolicyStep:
        outputs = forward(self.network, obs, state, with_value="value" in self.extras)
        return self.draw(outputs, state, mask, rng)


class GreedyActor(Actor):
    """Acts by an algorithm's ``predict``, and lets an :class:`Exploration` disturb that.

    ``predict`` gives the action itself or, for discrete actions, a score for each option. Without
    an exploration, scores are sampled as logits, and actions come from the algorithm's ``sample``.

    Attributes:
        steps: The environment steps that the run has taken, for the exploration's schedule.
    """

    def __init__(self, algorithm: Algorithm, observations: Observations, head: ActionHead) -> None:
        super().__init__(algorithm.model, observations, head)
        self._algorithm = algorithm
        self.exploration: Exploration | None = None
        self.steps = 0

    def end_episodes(self, last: np.ndarray, first_copy: int = 0) -> None:
        if self.exploration and last.any():
            self.exploration.reset(first_copy + np.flatnonzero(last))

    def exploration_state(self) -> State:
        return self.exploration.state_dict() if self.exploration else {}

    def load_exploration_state(self, state: Mapping[str, Any]) -> None:
        if self.exploration:
            self.exploration.load_state_dict(state)

    def _forward(self, obs: Nest, state: Tensor | None) -> Outputs:
        return Outputs(self._algorithm.predict(obs))

    def _best_action(self, outputs: Outputs, mask: Tensor | None) -> Nest:
        if self._are_scores(outputs.policy):
            return self.head.distribution(outputs.policy, mask).mode()
        if mask is not None:
            raise InputError(
                f"a mask needs {type(self._algorithm).__name__}.predict to give a float score for "
                f"each option, [B, {self.head.width}], and not the action itself"
            )
        return outputs.policy

    def _explore(
        self, obs: Nest, state: Tensor | None, mask: np.ndarray | None, rng: np.random.Generator
    ) -> PolicyStep:
        if self.exploration is None:
            return PolicyStep(self._sample(obs, mask, rng), None, {})
        best = self._checked_arrays(
            self._best_action(self._forward(obs, None), self._mask_tensor(mask))
        )
        action = self.exploration.explore(best, self.head, mask, rng, self.steps)
        return PolicyStep(action, None, {})

    def _sample(self, obs: Nest, mask: np.ndarray | None, rng: np.random.Generator) -> Nest:
        if not self.head.continuous_size:
            scores = self._algorithm.predict(obs)
            if mask is not None or self._are_scores(scores):
                return self.head.distribution(to_host(scores), _mask_on_host(mask)).sample(rng)
        if hasattr(self._algorithm, "exploring_action"):
            return self._checked_arrays(self._algorithm.exploring_action(obs, rng))
        return self._checked_arrays(self._algorithm.sample(obs, rng)[0])

    def _checked_arrays(self, action: Nest) -> Nest:
        if self.head.continuous_size == self.head.width and isinstance(action, Tensor):
            self.head.check_width(action)
        return _as_arrays(action)

    def _are_scores(self, prediction: Nest) -> bool:
        if self.head.continuous_size or isinstance(prediction, tuple | Mapping):
            return False
        return len(prediction.shape) == 2 and paddle.is_floating_point(prediction)


class TeamActor(GreedyActor):
    """Acts for several agents, each on its own observation.

    The algorithm's ``predict`` gives what the head's distribution takes, for all agents side by
    side. If it has a ``state_size``, it also takes and gives a recurrent state.
    """

    def __init__(self, algorithm: Algorithm, observations: Observations, head: ActionHead) -> None:
        super().__init__(algorithm, observations, head)
        self.state_size = getattr(algorithm, "state_size", 0)

    def _forward(self, obs: Nest, state: Tensor | None) -> Outputs:
        if state is None:
            return Outputs(self._algorithm.predict(obs))
        policy, state = self._algorithm.predict(obs, state)
        return Outputs(policy, None, state)

    def _best_action(self, outputs: Outputs, mask: Tensor | None) -> Nest:
        return self.head.distribution(outputs.policy, mask).mode()

    def _explore(
        self, obs: Nest, state: Tensor | None, mask: np.ndarray | None, rng: np.random.Generator
    ) -> PolicyStep:
        outputs = self._forward(obs, state)
        distribution = self.head.distribution(to_host(outputs.policy), _mask_on_host(mask))
        if self.exploration is None:
            return PolicyStep(distribution.sample(rng), outputs.state, {})
        best = _as_arrays(distribution.mode())
        action = self.exploration.explore(best, self.head, mask, rng, self.steps)
        return PolicyStep(action, outputs.state, {})


def _as_arrays(tensors: Nest) -> Nest:
    if isinstance(tensors, Tensor):
        return tensors.numpy()
    return pack(tensors, read(leaves(tensors)))


def _mask_on_host(mask: np.ndarray | None) -> Tensor | None:
    return None if mask is None else to_tensor(np.asarray(mask, np.bool_), paddle.CPUPlace())


class PredictGraph:
    """Maps an observation's leaves, any state and any mask to what ``predict`` returns.

    Attributes:
        inputs: Each input's shape and dtype, by name.
        outputs: The outputs' names.
    """

    def __init__(self, actor: Actor, *, masked: bool) -> None:
        self._actor = actor
        parts = actor.observations.parts
        self.inputs = {part.name: ((None, *part.shape), part.exported_dtype) for part in parts}
        self.outputs = [name for name, _ in named_leaves(actor.head.spec, "action")]
        check_names_differ([*(part.name for part in parts), *self.outputs])
        if actor.state_size:
            self.inputs["state"] = ((None, actor.state_size), "float32")
            self.outputs.append("next_state")
        if masked:
            self.inputs["action_mask"] = ((None, actor.head.mask_size), "bool")

    def compute(self, *tensors: Tensor) -> Nest:
        """Return the tensors of ``outputs`` from those of ``inputs``."""
        obs, state, mask = self._prepare(tensors)
        return self._finish(self._actor._forward(obs, state), mask)

    # Where Paddle rewrites the source of the user's network, it must leave these two alone.
    @paddle.jit.not_to_static
    def _prepare(self, tensors: tuple[Tensor, ...]) -> tuple[Nest, Tensor | None, Tensor | None]:
        named = dict(zip(self.inputs, tensors, strict=True))
        obs = self._actor.observations.from_tensors(named)
        return obs, named.get("state"), named.get("action_mask")

    @paddle.jit.not_to_static
    def _finish(self, outputs: Outputs, mask: Tensor | None) -> Nest:
        action = self._actor._best_action(outputs, mask)
        results = leaves(self._actor.head.tensors_to_env(action))
        if self._actor.state_size:
            results.append(outputs.state)
        return results[0] if len(results) == 1 else tuple(results)
