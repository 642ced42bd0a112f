"""The base of the wrappers that PARL programs use, which fit gym and Gymnasium alike."""

from typing import Any

import gymnasium

from parl_algos._envs.legacy_gym import layers
from parl_algos._envs.types import EitherEnv

_PRIVATE_BUT_USED = ("_max_episode_steps", "_elapsed_steps")


class ForwardingWrapper(gymnasium.Wrapper):
    """Passes calls on as they are, and looks up unknown attributes inside, as gym's did."""

    env: Any

    def __init__(self, env: EitherEnv) -> None:
        super().__init__(gymnasium.Env())  # It refuses to be given any other kind.
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name != "env" and (name in _PRIVATE_BUT_USED or not name.startswith("_")):
            return getattr(_owner(self.env, name), name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        """Set an attribute in the layer that has it, not in one through which it only shows."""
        owner = _owner(self, name)
        found = hasattr(owner, name)
        if found or force:
            setattr(owner if found else self, name, value)
        return found or force

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The registry's entry for the wrapped environment."""
        return getattr(self.env, "spec", None)

    def reset(self, **kwargs: object) -> Any:
        """Reset the wrapped environment."""
        return self.env.reset(**{key: value for key, value in kwargs.items() if value is not None})

    def seed(self, seed: int | None = None) -> Any:
        """Seed the wrapped environment, if it has such a method."""
        return self.env.seed(seed)

    def render(self, *args: Any, **kwargs: Any) -> Any:
        """Render the wrapped environment."""
        return self.env.render(*args, **kwargs)


def _owner(env: object, name: str) -> object:
    """Return the outermost layer that itself has ``name``, or else the innermost."""
    for layer in layers(env):
        if name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name):
            break
    return layer
