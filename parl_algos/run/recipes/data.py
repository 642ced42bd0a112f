"""The settings that name recorded data, and how a run reads that data."""

from __future__ import annotations

import ast
import json
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from parl_algos._base.messages import option
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run.recipes.base import setting
from parl_algos.run.recipes.needs import Setup, part_of
from parl_algos.run.recipes.values import NOT_NEGATIVE, count, optional, text

if TYPE_CHECKING:
    from gymnasium import Space
    from gymnasium.vector import VectorEnv

    from parl_algos.agents import PolicyAgent
    from parl_algos.data import Experience

_DEMO_UPDATES_HELP = "With demos: the updates that this takes."
_ROWS_PREFIX = "<rows "
_SPACE_EXAMPLES = (
    "Box(0, 100), Box([0, -5], [1, 5]), Discrete(20, start=1) or MultiDiscrete([2, 3])"
)


class NamedRows(str):
    """What a config records for a data set, with the ``rows`` themselves at hand."""

    rows: Experience

    @classmethod
    def of(cls, rows: Experience, name: str | None = None) -> NamedRows:
        """Rows that no file holds are named by their checksum."""
        from parl_algos.data.dataset import checksum_of

        named = cls(name or f"{_ROWS_PREFIX}{checksum_of(rows):08x}>")
        named.rows = rows
        return named


def path_or_rows(name: str, value: object) -> str | None:
    """Read a data set's path, or the data set itself, or none."""
    if value is None or isinstance(value, NamedRows):
        return value
    if isinstance(value, str | os.PathLike):
        return None if str(value).lower() == "none" else text(name, value)
    from parl_algos.data.dataset import as_dataset

    return NamedRows.of(as_dataset(value, name))


def read_rows(name: str, source: str, step_limit: int | None = None) -> Experience:
    """Return the rows that the setting ``name`` stands for."""
    from parl_algos.data import load_dataset

    if isinstance(source, NamedRows):
        return source.rows
    if source.startswith(_ROWS_PREFIX):
        raise InputError(
            f"the run's {name} came from Python and not from a file, so the run does not keep it. "
            f"Pass the same rows again, as {name}="
        )
    return load_dataset(source, max_episode_steps=step_limit)


def rows_for(
    agent: PolicyAgent, env: VectorEnv | None, name: str, source: str, *, strict: bool
) -> Experience:
    """As :func:`read_rows`, in the shapes of the agent's spaces, and cut at ``env``'s limit."""
    from parl_algos.data import spec_from_space
    from parl_algos.data.dataset import check_fits
    from parl_algos.data.logs import check_same_columns
    from parl_algos.env.vector import call_copies

    step_limit = None if env is None else (call_copies(env, "declared_step_limit") or [None])[0]
    if step_limit is None and not strict:
        step_limit = sys.maxsize  # No episode is cut, and no hidden limit is looked for.
    specs = spec_from_space(agent.observation_space), spec_from_space(agent.action_space)
    owner = "the agent" if env is None else "the environment"
    rows = check_fits(read_rows(name, source, step_limit), *specs, source, owner)
    if strict and env is not None:
        check_same_columns(rows.obs, env.reset(seed=0)[0], owner)
    return rows


def check_has_masks(agent: PolicyAgent, env: VectorEnv, rows: Experience, source: str) -> None:
    """Refuse rows that lack the masks which the environment offers."""
    from parl_algos.env.vector import report_action_masks

    keys = {*rows.extras, *(rows.obs if isinstance(rows.obs, dict) else ())}
    lacks_masks = agent.action_masks and not keys & {"action_mask", "action_masks"}
    if lacks_masks and agent.as_actor().head.mask_size:
        env.reset(seed=0)
        if report_action_masks(env, final=False) is not None:
            raise InputError(
                f"the environment offers action masks, and {source} has none, so targets "
                "would count on illegal actions. Add the column 'action_mask' or, to train "
                f"without, pass {option('strict_rows', False)}."
            )


def space_as_text(name: str, value: object) -> str | None:
    """Read an action space, or its spelling, as the JSON that a config records."""
    from parl_algos.data.spaces import space_to_json

    space = read_action_space(value)
    return None if space is None else json.dumps(space_to_json(space))


def read_action_space(value: object) -> Space | None:
    """Return a space that is given as itself, as JSON, or as in ``Box(0, 100)``."""
    from gymnasium import Space

    from parl_algos.data.spaces import space_from_json

    if value is None or isinstance(value, Space):
        return value
    problem = (
        f"{option('action_space')} must be a space such as {_SPACE_EXAMPLES}, got {value!r:.80}"
    )
    if not isinstance(value, str):
        raise InputTypeError(problem)
    if value.lower() == "none":
        return None
    try:
        return space_from_json(json.loads(value)) if value.startswith("{") else _called(value)
    except (AssertionError, LookupError, MemoryError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(problem) from error


def _called(spelled: str) -> Space:
    """Build one of Gymnasium's flat spaces from a call whose arguments are literals."""
    import numpy as np
    from gymnasium import spaces

    call = ast.parse(spelled.strip(), mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ValueError("it is no call")
    arguments = [ast.literal_eval(each) for each in call.args]
    keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    kinds: dict[str, Any] = {
        "box": spaces.Box,
        "discrete": spaces.Discrete,
        "multidiscrete": spaces.MultiDiscrete,
        "multibinary": spaces.MultiBinary,
    }
    kind = kinds[call.func.id.lower()]
    if kind is spaces.Box:
        arguments[:2] = [
            np.array(x, np.float32) if isinstance(x, list) else x for x in arguments[:2]
        ]
    return kind(*arguments, **keywords)


def _fresh_feed_forward_policy(name: str, setup: Setup) -> str | None:
    """Need a run that plays its own steps, with a network that has yet to learn."""
    if setup.asked.get("dataset"):
        return (
            f"starts a run that plays its environment, and one on {option('dataset')} plays none. "
            "Leave one of the two out."
        )
    if "game" in setup.kinds:
        return "is for one agent's episodes, and this is a turn-based game. Leave it out."
    if setup.initial_config:
        return (
            f"is cloned first, which would undo the policy of {option('init_from')}. Leave one of "
            "the two out."
        )
    if setup.asked.get("recurrent") or (setup.agent is not None and setup.agent.state_size):
        return "holds no states of a recurrent network. Leave one of the two out."
    return None


WITH_DATASET = part_of("learning from a data set", "dataset", "data.npz")
WITH_DEMOS = part_of("starting from demonstrations", "demos", "data.npz")


def with_recorded_data(name: str, setup: Setup) -> str | None:
    """Need a data set or demonstrations."""
    return None if setup.asked.get("demos") else WITH_DATASET(name, setup)


@dataclass(frozen=True, kw_only=True)
class CloningTerm:
    """Keeps an actor-critic near the actions of a data set."""

    bc_alpha: float | None = setting(
        2.5,
        "With a data set or demos: the critic's weight against cloning; none does not clone.",
        optional(NOT_NEGATIVE),
        needs=with_recorded_data,
    )

    def _bc_alpha(self) -> float | None:
        return self.bc_alpha if has_recorded_data(self) else None


def has_recorded_data(recipe: object) -> bool:
    """Say whether a recipe learns from a data set or from demonstrations."""
    return bool(vars(recipe).get("dataset") or vars(recipe).get("demos"))


@dataclass(frozen=True, kw_only=True)
class DemoSettings:
    """Lets a recipe start from demonstrations."""

    demos: str | None = setting(
        None,
        "Clone this data set and fit the critic to it, before the first step.",
        path_or_rows,
        needs=_fresh_feed_forward_policy,
    )
    demo_updates: int = setting(10_000, _DEMO_UPDATES_HELP, needs=WITH_DEMOS)


@dataclass(frozen=True, kw_only=True)
class RolloutDemoSettings(DemoSettings):
    """The same for a rollout algorithm."""

    strict_rows: bool = setting(
        True, "Refuse demos whose rows seem false; without it they are used."
    )


@dataclass(frozen=True, kw_only=True)
class ReplayDemoSettings(DemoSettings):
    """The same for a replay algorithm, which goes on drawing half of each batch from them."""

    demo_updates: int = setting(5000, _DEMO_UPDATES_HELP, needs=WITH_DEMOS)
    demo_half_life: int = setting(
        100,
        "With demos: the updates in which the term that keeps the policy near the data halves.",
        count(),
        needs=WITH_DEMOS,
    )
