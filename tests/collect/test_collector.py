import numpy as np
import pytest

from parl_algos.collect import Collector
from parl_algos.env import make_env
from parl_algos.errors import NonFiniteError
from tests.tasks import Counter


class Random:
    def __init__(self, actions):
        self.actions, self.rng = actions, np.random.default_rng(0)

    def act(self, obs):
        return self.rng.integers(self.actions, size=len(obs))

    def to_env(self, action):
        return action


def test_no_row_joins_two_episodes():
    kinds = iter([([2], False), ([3, 1], True)])
    collector = Collector(make_env(lambda: Counter(*next(kinds)), 2), Random(2))
    rows, episodes = zip(*(collector.step() for _ in range(4)), strict=True)
    for row in rows:
        assert (row.next_obs - row.obs).tolist() == [[0, 1], [0, 1]]
    assert [row.last.tolist() for row in rows] == [[0, 0], [1, 0], [0, 1], [1, 1]]
    assert [row.discount.tolist() for row in rows] == [[1, 1], [0, 1], [1, 1], [0, 1]]
    ended = [episode for step in episodes for episode in step]
    assert [episode[:4] for episode in ended] == [
        (3, 2, 2, 0),
        (6, 3, 3, 1),
        (7, 2, 2, 0),
        (8, 1, 1, 1),
    ]


def test_terminated_and_truncated_at_once_is_terminated():
    class Both(Counter):
        def step(self, action):
            return *super().step(action)[:2], True, True, {}

    assert Collector(make_env(Both), Random(2)).step()[0].discount.tolist() == [0]


@pytest.mark.parametrize(
    ("game", "actions", "lives"), [("breakout", 4, 5), ("space_invaders", 6, 3)]
)
def test_a_lost_life_ends_the_return_while_the_log_gets_whole_games(game, actions, lives):
    options = {"seed": 0, "clip_rewards": True, "life_ends_return": True}
    with make_env(game) as env, make_env(game) as twin:
        collector, plain = (
            Collector(env, Random(actions), **options),
            Collector(twin, Random(actions), seed=0),
        )
        rows, score, episodes = [], 0, []
        while not episodes:
            row, episodes = collector.step()
            rows.append(row)
            score += plain.step()[0].reward[0]
    assert sum(row.discount[0] == 0 for row in rows) == sum(row.last[0] for row in rows) == lives
    assert [row.extras["episode_over"][0] for row in rows] == [False] * (len(rows) - 1) + [True]
    assert episodes[0][1:3] == (score, len(rows))
    assert {row.reward[0] for row in rows} <= {0, 1}
    if game == "space_invaders":
        assert score >= 5 * sum(row.reward[0] for row in rows) > 0


@pytest.mark.parametrize(("nan_in", "at"), [("reward", 2), ("observation", 2), ("observation", 3)])
def test_a_nan_is_named(nan_in, at):
    collector = Collector(make_env(lambda: Counter(nan_at=at, nan_in=nan_in)), Random(2))
    with pytest.raises(NonFiniteError, match=f"^copy 0, episode 1, step {at}: {nan_in}.* got nan"):
        for _ in range(3):
            collector.step()
    assert collector.steps == at - 1
