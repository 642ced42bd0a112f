"""Let Gymnasium's own wrappers work around an environment with an older ``reset`` or ``step``."""

from typing import Any

import gymnasium

from parl_algos._base.types import NestLike
from parl_algos._envs.legacy_gym import accepts, layers
from parl_algos._envs.old_results import as_five_values, as_pair
from parl_algos._envs.wrapper import ForwardingWrapper


def adapt_core(env: object) -> None:
    """Put an adapter under the wrappers that ``gymnasium.make`` adds, which unpack five values."""
    *wrappers, core = layers(env)
    if wrappers and _is_stock(wrappers[-1]) and not _is_stock(core):
        wrappers[-1].env = _CurrentResults(core)


def _is_stock(layer: object) -> bool:
    return type(layer).__module__.startswith(("gymnasium.", "ale_py."))


class _CurrentResults(ForwardingWrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._refused = [name for name in ("seed", "options") if not accepts(env.reset, name)]

    def reset(self, **kwargs: object) -> Any:
        for name in self._refused:
            if kwargs.get(name) is None:
                kwargs.pop(name, None)
        return as_pair(self.env.reset(**kwargs), self.env.observation_space)

    def step(self, action: NestLike) -> Any:
        return as_five_values(self.env.step(action))
