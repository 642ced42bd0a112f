"""Train A2C on an Atari game.

    python examples/a2c_atari.py --env pong --steps 1e7 --run-dir runs/pong

Ctrl-C saves and exits, and --resume goes on. `parl-algos eval runs/pong` scores the result.
"""

import argparse
import json
import sys
from pathlib import Path

import parl_algos
from parl_algos.cli import exit_on_error
from parl_algos.run import Callback


class ShowLayers(Callback):
    """Shows the three layers that `train` has put together."""

    def on_start(self, run):
        agent = run.agent  # Explores, and turns arrays into tensors.
        algorithm = agent.alg  # Holds the loss and the optimiser.
        model = algorithm.model  # A Nature CNN with a policy head and a value head.
        weights = sum(parameter.numpy().size for parameter in model.parameters())
        layers = " > ".join(type(layer).__name__ for layer in (agent, algorithm, model))
        print(f"{layers} with {weights:,} weights, on {run.settings.num_envs} games at once")


def game_of(run_dir):
    """Return the game of an earlier run, so that --resume needs no --env."""
    try:
        game = json.loads(Path(run_dir, "config.json").read_bytes())["env"]
    except (OSError, ValueError, LookupError, TypeError):
        return "pong"  # `train` says what is wrong with the folder.
    return "pong" if ":" in str(game) else game  # A file never names a module to import.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.error = lambda message: parser.exit(2, f"error: {message}. See --help.\n")
    parser.add_argument("--env", help="the game; by default pong")
    parser.add_argument("--steps", help="environment steps over all copies; by default 1e7")
    parser.add_argument("--seed", help="by default 0")
    parser.add_argument("--run-dir", help="by default a fresh folder under runs/")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --run-dir")
    flags = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    game = flags.pop("env", None) or (game_of(flags.get("run_dir")) if flags["resume"] else "pong")

    agent = parl_algos.train("a2c", game, callbacks=[ShowLayers()], **flags)
    print(f"Score it with: {Path(sys.executable).with_name('parl-algos')} eval {agent.run_dir}")


if __name__ == "__main__":
    with exit_on_error():
        main()
