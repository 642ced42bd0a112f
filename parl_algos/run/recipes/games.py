"""The settings of self-play."""

from dataclasses import dataclass

from parl_algos._base.messages import option
from parl_algos.errors import InputError
from parl_algos.run.recipes.base import Recipe, setting
from parl_algos.run.recipes.needs import Setup
from parl_algos.run.recipes.values import SHARE, count

GAME = {"maximize": "elo", "eval_episodes": 200, "board_channels": 32}
"""The defaults that all algorithms have for a game."""


def _self_play(name: str, setup: Setup) -> str | None:
    if "game" in setup.kinds:
        return None
    return "is for self-play, in a turn-based game of two equal players. Leave it out."


@dataclass(frozen=True, kw_only=True)
class SelfPlaySettings:
    """Lets a recipe for one agent train on a turn-based game of two equal players."""

    pool_size: int = setting(
        12, "In a game: the most snapshots to keep as opponents.", count(1, 1000), needs=_self_play
    )
    pool_share: float = setting(
        0.25,
        "In a game: the share played against the pool, and not the current policy.",
        SHARE,
        needs=_self_play,
    )
    snapshot_every: int = setting(
        50_000, "In a game: steps between snapshots.", count(), needs=_self_play
    )


def check_can_train_on_a_game(recipe: Recipe) -> None:
    """Refuse an algorithm for one agent that cannot play itself, or not with these settings."""
    if recipe._for_teams:
        return
    if not isinstance(recipe, SelfPlaySettings) or vars(recipe).get("dataset"):
        raise InputError(
            "this environment is a turn-based game. Two players of equal spaces train by "
            "self-play, under ppo or dqn, and any others under mappo"
        )
    for name in ("subprocesses", "collectors"):
        if vars(recipe)[name]:
            raise InputError(
                f"{option(name)} cannot serve self-play, whose opponents move in the process that "
                "learns. Leave it out"
            )
