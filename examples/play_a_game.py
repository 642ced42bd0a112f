"""Learn tic-tac-toe or connect four by self-play, and then play it in the terminal."""

import argparse

import numpy as np
import pettingzoo

import parl_algos

GAMES = {"tictactoe": "classic/tictactoe-v3", "connect-four": "classic/connect_four-v3"}


def show(planes):
    """Print the board, with your marks as X. In tic-tac-toe, free squares have numbers."""
    is_small = planes.shape[1] == 3
    board = np.arange(9).reshape(3, 3).astype(str) if is_small else np.full(planes.shape[:2], ".")
    board[planes[..., 0] > 0] = "X"
    board[planes[..., 1] > 0] = "O"
    for row in board if is_small else [*board, range(7)]:
        print(*row)


def ask_for_move(obs):
    legal = [str(move) for move in np.flatnonzero(obs["action_mask"])]
    while (answer := input(f"Your move, of {' '.join(legal)}: ").strip()) not in legal:
        print("That is none of them.")
    return int(answer)


def play(agent, game, seat):
    game.reset()
    you = game.possible_agents[seat]
    while not any(game.terminations.values()):
        obs = game.observe(game.agent_selection)
        if game.agent_selection == you:
            show(obs["observation"])
            game.step(ask_for_move(obs))
        else:
            game.step(agent.predict(obs))
    show(game.observe(you)["observation"])
    print({1: "You win.", 0: "A draw.", -1: "You lose."}[game.rewards[you]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", nargs="?", choices=GAMES, default="tictactoe")
    parser.add_argument(
        "--steps", type=int, default=200_000, help="to train first, if not yet done"
    )
    parser.add_argument("--second", action="store_true", help="let the policy begin")
    flags = parser.parse_args()
    name = GAMES[flags.game]
    folder = f"runs/{flags.game}"
    agent = parl_algos.train("ppo", name, steps=flags.steps, run_dir=folder, resume="auto")
    try:
        play(agent, pettingzoo.make("aec", name), int(flags.second))
    except (EOFError, KeyboardInterrupt):
        print("\nYou resign.")
