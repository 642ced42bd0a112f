"""Actors: an observation, a state and a mask go in, and a ``PolicyStep`` comes out."""

import abc
import contextlib
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import paddle
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike
from paddle import Tensor

from parl_algos._base.machine import after_fork
from parl_algos._base.nest import Nest, State, leaves, map_nest, pack
from parl_algos.agents.exploration import Exploration
from parl_algos.agents.observations import Observations
from parl_algos.algorithms import ReplayAlgorithm
from parl_algos.core import Algorithm, pure
from parl_algos.data import PolicyStep
from parl_algos.data.actions import MASK
from parl_algos.data.experience import RECURRENT_STATE
from parl_algos.models.actor_critic import cnns_of, keeping_passes
from parl_algos.models.network import Outputs, PolicyNetwork, forward, traits_of
from parl_algos.ops import Policy
from parl_algos.ops.device import Place, computing_on, has_accelerator
from parl_algos.ops.heads import ActionHead
from parl_algos.ops.kernels.native import native_for
from parl_algos.ops.private_api import to_tensor
from parl_algos.ops.tape.purity import is_marked
from parl_algos.ops.tape.tapes import Tapes
from parl_algos.ops.tape.tracer import are_large_images
from parl_algos.ops.tensors import as_tensor, read, remember

# Each number of rows has a tape of its own. Beyond, Paddle's overhead no longer matters much.
_MOST_TRACED_ROWS = 64

_LOCKS: "weakref.WeakKeyDictionary[paddle.nn.Layer, threading.RLock]" = weakref.WeakKeyDictionary()

after_fork(_LOCKS.clear)


def mode_lock(model: paddle.nn.Layer) -> "threading.RLock":
    """Return the model's lock. It is kept apart from the model, which can thus still be copied."""
    return _LOCKS.get(model) or _LOCKS.setdefault(model, threading.RLock())


class Actor(abc.ABC):
    """An agent's acting half. It never learns; collectors, ``predict`` and exports all use it.

    :meth:`PolicyAgent.as_actor` returns an agent's own. It keeps the recurrent state of each
    environment copy that is being trained on.

    Attributes:
        head: The :class:`ActionHead` of the action space.
        state_size: The width of a recurrent policy's state, and 0 for any other policy.
        extras: Which of ``state``, ``next_state`` and ``log_prob`` :meth:`act` reports.
    """

    state_size = 0
    extras: tuple[str, ...] = ()

    def __init__(
        self, model: paddle.nn.Layer, observations: Observations, head: ActionHead
    ) -> None:
        self.head = head
        self.observations = observations
        self._state: Tensor | None = None
        self._first_parameter = next(iter(model.parameters()), None)
        self._layers = model.sublayers(include_self=True)
        self._tapes = Tapes(4 * _MOST_TRACED_ROWS, "Acting")

    @property
    def place(self) -> "Place | None":
        """Where the model's weights are, or None if it has none."""
        return None if self._first_parameter is None else self._first_parameter.place

    def act(
        self, obs: Nest, mask: np.ndarray | None, rng: np.random.Generator | None
    ) -> PolicyStep:
        """Explore in each copy that is being trained on, and advance its recurrent state.

        The arguments and the result are those of :meth:`step`. Its ``info`` also has any mask.
        """
        state = None
        if self.state_size:
            copies = self.observations.count(obs)
            is_kept = self._state is not None and len(self._state) == copies
            state = self._state if is_kept else self.initial_state(copies)
        step = self.step(obs, state, mask, rng)
        self._state = step.state
        if mask is not None:
            step.info[MASK] = mask
        if state is not None:
            states = {RECURRENT_STATE: state, "next_state": step.state}
            names = [name for name in states if name in self.extras]
            step.info.update(zip(names, read([states[name] for name in names]), strict=True))
        return step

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
            feed-forward policy; and in ``info`` any log-probabilities.
        """
        if state is None and self.state_size:
            state = self.initial_state(self.observations.count(obs))
        if rng is not None:
            return self._explore(obs, state, mask, rng)
        action, next_state = self._compute(self._best, obs, state, _as_flags(mask))
        return PolicyStep(action, self._as_state(next_state), {})

    def initial_state(self, count: int) -> Tensor:
        """Return the state at an episode's start: float32 zeros ``[count, state_size]``."""
        return self.tensor(np.zeros((count, self.state_size)))

    def tensors(self, obs: Nest) -> Nest:
        """Turn a batch of observations into the model's input: cast, normalised, on its device."""
        return self.observations.fitting(obs).tensors(obs, self.place)

    def arrays(self, obs: Nest) -> Nest:
        """As :meth:`tensors`, but leave the input in NumPy arrays."""
        return self.observations.fitting(obs).arrays(obs)

    def tensor(self, array: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
        """Copy an array to the model's device."""
        values = np.asarray(array, dtype)
        tensor = to_tensor(values, self.place)
        if values.dtype == np.int64:  # Checks of an action's range would read it back.
            remember(tensor, values)
        return tensor

    def end_episodes(self, last: np.ndarray, first_copy: int = 0) -> None:
        """Follow the step after :meth:`act`: copies start anew where the bool ``last`` is true."""
        if self._state is not None and len(self._state) == len(last) and last.any():
            self._state = self._state * self.tensor(~last[:, None])

    def restart(self) -> None:
        """Start anew in every copy."""
        self._state = None

    def state_dict(self) -> State:
        """Return what the next :meth:`act` depends on, besides weights and the generator."""
        if not self.state_size:
            return {}
        return {"recurrent_state": None if self._state is None else self._state.numpy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        saved = state.get("recurrent_state")
        self._state = None if saved is None else self.tensor(saved)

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

    def _compute(
        self,
        function: Callable[..., Any],
        obs: Nest,
        state: Tensor | None,
        extra: np.ndarray | None,
    ) -> Any:
        """Return a pure function of the model's input, the state, and a mask or noise."""
        with self.exclusive():
            native = native_for(self._first_parameter)
            if native is None or self.observations.count(obs) > _MOST_TRACED_ROWS:
                inputs = self.tensors(obs)
            else:
                arrays = self.arrays(obs)
                arguments = arrays, state, extra
                result = self._tapes.evaluate(native, function, arguments, self.inference)
                if result is not None:
                    return result
                inputs = map_nest(lambda array: to_tensor(array, self.place), arrays)
            with self.inference():
                tensor = None if extra is None else self.tensor(extra, extra.dtype)
                return _as_arrays(function(inputs, state, tensor))

    def _normal_noise(self, obs: Nest, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((self.observations.count(obs), self.head.width), np.float32)

    def _as_state(self, array: np.ndarray | None) -> Tensor | None:
        if array is None:
            return None
        state = self.tensor(array)
        remember(state, array)  # A rollout or a memory keeps it.
        return state

    @pure
    def _best(self, obs: Nest, state: Tensor | None, mask: Tensor | None) -> tuple[Nest, Any]:
        outputs = self._forward(obs, state)
        return self._best_action(outputs, mask), outputs.state

    @pure
    def _policy(self, obs: Nest, state: Tensor | None, mask: None) -> tuple[Policy, Any]:
        outputs = self._forward(obs, state)
        return self.head.checked(outputs.policy), outputs.state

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
        keeps_passes: Whether the built-in CNN keeps what it computes in :meth:`act`, for a pass
            with gradients over the whole rollout.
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
        self.state_size = int(traits_of(model).state_size)
        self.keeps_passes = False
        self._cnns = cnns_of(model)
        # A device would be given noise and three more operations, where the host can draw.
        self._draws_normals = isinstance(head.space, spaces.Box) and not has_accelerator()
        self._begins_rollout = True

    def act(
        self, obs: Nest, mask: np.ndarray | None, rng: np.random.Generator | None
    ) -> PolicyStep:
        if not (self.keeps_passes and self._cnns):
            return super().act(obs, mask, rng)
        with self.exclusive(), keeping_passes(self._cnns, self._begins_rollout):
            self._begins_rollout = False
            return super().act(obs, mask, rng)

    def begin_rollout(self) -> None:
        """Have the next :meth:`act` drop whatever the earlier ones have kept."""
        self._begins_rollout = True

    def values(self, obs: Nest) -> np.ndarray:
        """Return what a feed-forward network's ``value`` gives for a batch, in eval mode."""
        return self._compute(self._value, obs, None, None)

    def traced_values(self, obs: Nest) -> np.ndarray | None:
        """Do so for a batch of a size that recurs; but return None unless a tape can."""
        native = native_for(self._first_parameter)
        if native is None or self.state_size or any(map(are_large_images, leaves(obs))):
            return None
        with self.exclusive():
            arguments = self.arrays(obs), None, None
            values = self._tapes.evaluate(native, self._value, arguments, self.inference)
        return cast(np.ndarray | None, values)

    @pure
    def _drawn(self, obs: Nest, state: Tensor | None, noise: Tensor) -> tuple[Tensor, Any]:
        (mean, log_std), next_state = self._policy(obs, state, None)
        return mean + paddle.exp(log_std) * noise, next_state

    @pure
    def _value(self, obs: Nest, state: None, mask: None) -> Tensor:
        return as_tensor("the model's value", self.network.value(obs))

    def _forward(self, obs: Nest, state: Tensor | None) -> Outputs:
        return forward(self.network, obs, state, with_value=False)

    def _best_action(self, outputs: Outputs, mask: Tensor | None) -> Nest:
        return self.head.distribution(outputs.policy, mask).mode()

    def _explore(
        self, obs: Nest, state: Tensor | None, mask: np.ndarray | None, rng: np.random.Generator
    ) -> PolicyStep:
        if self._draws_normals and "log_prob" not in self.extras:
            noise = self._normal_noise(obs, rng)
            action, next_state = self._compute(self._drawn, obs, state, noise)
            return PolicyStep(action, self._as_state(next_state), {})
        policy, next_state = self._compute(self._policy, obs, state, None)
        action = self.head.sample(policy, mask, rng)
        info = {}
        if "log_prob" in self.extras:
            info["log_prob"] = self.head.on_host(policy, mask).log_prob(action).numpy()
        return PolicyStep(action, self._as_state(next_state), info)


class GreedyActor(Actor):
    """Acts by an algorithm's ``predict``, and lets an :class:`Exploration` disturb that.

    For a ``Box``, ``predict`` gives the action itself. For any other space, a team's included, it
    gives what the head's distribution takes, such as a score for each option. Without an
    exploration, that distribution is sampled, or else the algorithm's ``exploring_action`` acts.

    Attributes:
        steps: The environment steps that the run has taken, for the exploration's schedule.
    """

    def __init__(self, algorithm: Algorithm, observations: Observations, head: ActionHead) -> None:
        super().__init__(algorithm.model, observations, head)
        self.state_size = (
            algorithm.recurrent_size() if isinstance(algorithm, ReplayAlgorithm) else 0
        )
        self.exploration: Exploration | None = None
        self.steps = 0
        self._algorithm: Any = algorithm
        self._predicts_action = isinstance(head.space, spaces.Box)
        self._squashes = isinstance(algorithm, ReplayAlgorithm) and algorithm.squashes_actions

    def end_episodes(self, last: np.ndarray, first_copy: int = 0) -> None:
        super().end_episodes(last, first_copy)
        if self.exploration and np.count_nonzero(last):
            self.exploration.reset(first_copy + np.flatnonzero(last))

    def restart(self) -> None:
        super().restart()
        if self.exploration:
            self.exploration.reset()

    def state_dict(self) -> State:
        noise = self.exploration.state_dict() if self.exploration else {}
        return {**noise, **super().state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self.exploration:
            noise = {key: value for key, value in state.items() if key != "recurrent_state"}
            self.exploration.load_state_dict(noise)

    def _forward(self, obs: Nest, state: Tensor | None) -> Outputs:
        if state is not None:
            obs, state = self._algorithm.remember(obs, state)
        return Outputs(self._algorithm.predict(obs), None, state)

    def _best_action(self, outputs: Outputs, mask: Tensor | None) -> Nest:
        if not self._predicts_action:
            return self._squashed(self.head.distribution(outputs.policy, mask).mode(), paddle.tanh)
        self.head.check_width(outputs.policy)
        return outputs.policy

    def _explore(
        self, obs: Nest, state: Tensor | None, mask: np.ndarray | None, rng: np.random.Generator
    ) -> PolicyStep:
        if self.exploration is not None:
            best, next_state = self._compute(self._to_disturb, obs, state, _as_flags(mask))
            action = self.exploration.explore(best, self.head, mask, rng, self.steps)
        elif self._predicts_action and _is_pure(self._algorithm.exploring_action):
            noise = self._normal_noise(obs, rng)
            action, next_state = self._compute(self._exploring, obs, state, noise)
        elif self._predicts_action:
            with self.inference():
                action, next_state = _as_arrays(self._exploring(self.tensors(obs), state, rng))
        else:
            policy, next_state = self._compute(self._policy, obs, state, None)
            action = self._squashed(self.head.sample(policy, mask, rng), np.tanh)
        return PolicyStep(action, self._as_state(next_state), {})

    def _squashed(self, action: Nest, tanh: Callable[[Any], Any]) -> Nest:
        if not self._squashes:
            return action
        return map_nest(
            lambda spec, x: tanh(x) if spec.dtype.kind == "f" else x, self.head.spec, action
        )

    @pure
    def _to_disturb(self, obs: Nest, state: Tensor | None, mask: Tensor | None) -> tuple[Nest, Any]:
        if state is not None:
            obs, state = self._algorithm.remember(obs, state)
        return self._best_action(Outputs(self._algorithm.training_predict(obs)), mask), state

    @pure
    def _exploring(
        self, obs: Nest, state: Tensor | None, noise: Tensor | np.random.Generator
    ) -> tuple[Tensor, Any]:
        if state is not None:
            obs, state = self._algorithm.remember(obs, state)
        action = self._algorithm.exploring_action(obs, noise)
        self.head.check_width(action)
        return action, state


def _is_pure(method: object) -> bool:
    return isinstance(method, types.MethodType) and is_marked(method.__func__)


def _as_flags(mask: np.ndarray | None) -> np.ndarray | None:
    return None if mask is None else np.ascontiguousarray(mask, np.bool_)


def _as_arrays(nest: Nest) -> Any:
    """Return the arrays of a nest's tensors, by one read. A None stays."""
    found = leaves(nest)
    arrays = iter(read([tensor for tensor in found if tensor is not None]))
    return pack(nest, [None if tensor is None else next(arrays) for tensor in found])
