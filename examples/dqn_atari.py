"""Double, dueling DQN with prioritised replay on an Atari game.

python examples/dqn_atari.py [--game pong] [--steps 2e6] [--run-dir DIR [--resume]]
"""

import argparse

import parl_algos


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="pong")
    parser.add_argument("--steps", type=float, default=2e6)
    parser.add_argument("--episodes", type=int, default=10, help="Games to play at the end.")
    parser.add_argument("--run-dir")
    parser.add_argument("--resume", action="store_true")
    flags = parser.parse_args()

    agent = parl_algos.train(
        "dqn",
        flags.game,
        steps=flags.steps,
        priority_exponent=0.5,
        eval_every=0,
        run_dir=flags.run_dir,
        resume=flags.resume,
    )
    scores = parl_algos.evaluate(agent, flags.game, flags.episodes)
    print(f"mean return {scores['mean_return']:.1f}")


if __name__ == "__main__":
    main()
