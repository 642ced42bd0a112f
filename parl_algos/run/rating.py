"""Elo ratings, from games against a run's snapshots, and the taking of those snapshots."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parl_algos.agents import PolicyAgent
from parl_algos.collect.self_play import Pool, take_policy, twin_of
from parl_algos.run.callbacks import Evaluate
from parl_algos.run.evaluation import Match, evaluation_seed, open_copies, play_match
from parl_algos.run.loop import BuiltInCallback, Run, with_step
from parl_algos.run.players import RANDOM
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.task import Environment

_MOST_OPPONENTS = 6
_GAMES_EACH = 48
_POINTS_FOR_TENFOLD_ODDS = 400


def elo_rating(ratings: Sequence[float], scores: Sequence[float], games: int) -> float:
    """Return the rating at which the expected score against these opponents is the one made.

    ``scores`` count a draw as half a win, and are shares of ``games`` against each. One further
    draw against the strongest keeps a clean sweep finite.
    """
    opponents = np.array([*ratings, max(ratings)])
    weights = np.array([games] * len(ratings) + [1])
    made = weights @ np.array([*scores, 0.5])
    low = opponents.min() - 10 * _POINTS_FOR_TENFOLD_ODDS
    high = opponents.max() + 10 * _POINTS_FOR_TENFOLD_ODDS
    while high - low > 0.01:
        middle = (low + high) / 2
        expected = weights @ (1 / (1 + 10 ** ((opponents - middle) / _POINTS_FOR_TENFOLD_ODDS)))
        low, high = (middle, high) if expected < made else (low, middle)
    return round(float(low + high) / 2, 1)


class Snapshots(BuiltInCallback):
    """Adds the agent to its pool at intervals, with its rating if the run is evaluated.

    Random play has the rating 0, and each snapshot keeps the one that it came with.
    """

    def __init__(
        self, agent: PolicyAgent, pool: Pool, recipe: Recipe, environment: Environment
    ) -> None:
        self._agent = agent
        self._twin = twin_of(agent)
        self._pool = pool
        self._recipe = recipe
        self._environment = environment

    def on_update(self, run: Run) -> None:
        if not run.passed_multiple_of(vars(self._recipe)["snapshot_every"]):
            return
        try:
            rating = self._rate(bool) if self._recipe.eval_every else None
        except Exception as error:
            rating = None
            run._fail(with_step(error, run.step, run))
        self._pool.add(run.step, rating)

    def with_rating(self, evaluate: Evaluate) -> Evaluate:
        """Return an evaluation whose scores also have ``elo``."""

        def evaluate_and_rate(cancelled: Callable[[], bool]) -> dict[str, Any] | None:
            scores = evaluate(cancelled)
            rating = None if scores is None else self._rate(cancelled)
            return None if scores is None or rating is None else {**scores, "elo": rating}

        return evaluate_and_rate

    def _rate(self, cancelled: Callable[[], bool]) -> float | None:
        """Play opponents of all ages, since one may beat the newest and yet lose to older ones."""
        rated = [each for each in self._pool.snapshots if each.rating is not None]
        chosen = np.linspace(0, len(rated) - 1, min(len(rated), _MOST_OPPONENTS)).round()
        opponents = [rated[int(index)] for index in chosen]
        seed = evaluation_seed(self._recipe)
        scores = []
        with open_copies(self._environment, _GAMES_EACH, seed, threads=1) as games:
            for snapshot in opponents:
                if snapshot.policy is not None:
                    take_policy(self._twin, snapshot.policy)
                match = Match(self._agent, RANDOM if snapshot.policy is None else self._twin, False)
                result = play_match(match, games, _GAMES_EACH, seed, cancelled=cancelled)
                if result is None:
                    return None
                scores.append(result["win_rate"] + result["draw_rate"] / 2)
        return elo_rating([each.rating or 0.0 for each in opponents], scores, _GAMES_EACH)
