"""Scores of self-play against model-written opponents: perfect play, and a search of two plies.

python -m benchmarks.games RUN...
"""

import functools
import sys

import numpy as np

import parl_algos
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.tables import read_curve

GAMES = 2000
_rng = np.random.default_rng(0)
_BITS = 1 << (7 * np.arange(7) + np.arange(6)[::-1, None])
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@functools.cache
def _value(board: tuple[int, ...]) -> int:
    """Return 1, 0 or -1 for the player to move, whose marks are 1, under perfect play."""
    if any(sum(board[square] for square in line) == -3 for line in _LINES):
        return -1
    return max((_value_of_move(board, s) for s in range(9) if not board[s]), default=0)


def _value_of_move(board: tuple[int, ...], square: int) -> int:
    return -_value(tuple(-1 if s == square else -mark for s, mark in enumerate(board)))


def perfect_tictactoe(obs: dict[str, np.ndarray], action_mask: np.ndarray) -> int:
    """Play one of the best moves, at random."""
    planes = obs["observation"].astype(int)
    board = tuple((planes[..., 0] - planes[..., 1]).ravel().tolist())
    legal = np.flatnonzero(action_mask)
    values = np.array([_value_of_move(board, square) for square in legal])
    return int(_rng.choice(legal[values == values.max()]))


def _has_four(discs: int) -> bool:
    """Each column is seven bits, from the bottom up, of which the last stays empty."""
    pairs = ((discs & (discs >> shift), shift) for shift in (1, 6, 7, 8))
    return any(pair & (pair >> 2 * shift) for pair, shift in pairs)


def _free_squares(taken: int) -> dict[int, int]:
    """Return the bit at which a disc would land, for each column that is not full."""
    heights = {column: (taken >> 7 * column & 0b111111).bit_length() for column in range(7)}
    return {column: 1 << 7 * column + height for column, height in heights.items() if height < 6}


def two_plies(obs: dict[str, np.ndarray], action_mask: np.ndarray) -> int:
    """In connect four: win if it can, else leave no win to the reply, and otherwise at random."""
    own, other = (int((_BITS * plane).sum()) for plane in obs["observation"].transpose(2, 0, 1))

    def value(square: int) -> int:
        if _has_four(own | square):
            return 1
        replies = _free_squares(own | other | square).values()
        return -any(_has_four(other | reply) for reply in replies)

    values = {column: value(square) for column, square in _free_squares(own | other).items()}
    return int(_rng.choice([each for each in values if values[each] == max(values.values())]))


def report(run: str, games: int = GAMES) -> str:
    """Return a row of the results: the last policy's wins, draws and losses, and its ratings."""
    agent = parl_algos.load(run)
    game = (agent.run_config or {})["env"]
    cells = [run]
    opponents = {"tictactoe": perfect_tictactoe, "connect_four": two_plies}
    for opponent in ["random", *(rule for name, rule in opponents.items() if name in game)]:
        scores = parl_algos.evaluate(agent, game, games, seed=1, opponent=opponent)
        cells.append("{win_rate:.1%} / {draw_rate:.1%} / {loss_rate:.1%}".format(**scores))
    table = RunFolder(run).evaluations
    ratings = read_curve(table, "elo")[1]
    quarters = ratings[np.arange(1, 5) * len(ratings) // 4 - 1]
    cells.append(", ".join(f"{rating:.0f}" for rating in quarters))
    cells.append(f"{read_curve(table, 'seconds')[1][-1] / 60:.1f}")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| run | against random | against the rule | Elo by quarter | minutes |")
    for folder in sys.argv[1:]:
        print(report(folder), flush=True)
