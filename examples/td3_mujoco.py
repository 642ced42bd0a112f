"""TD3 on a MuJoCo task: train with a callback, then score and export the best policy.

    python examples/td3_mujoco.py [--env HalfCheetah-v5] [--steps 1e6] [--run-dir DIR] [--resume]

It needs the `mujoco` extra.
"""

import argparse

import parl_algos
from parl_algos.cli import exit_on_error
from parl_algos.run import export


def stop_at(score):
    """Return a callback that ends the run once a training episode reaches `score`."""

    def callback(run):
        if any(episode.episode_return >= score for episode in run.episodes):
            run.stop()

    return callback


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--steps")
    parser.add_argument("--seed")
    parser.add_argument("--run-dir")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument(
        "--stop-at", type=float, default=float("inf"), help="a return that is enough"
    )
    flags = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    env, enough = flags.pop("env"), flags.pop("stop_at")

    run_dir = parl_algos.train("td3", env, callbacks=[stop_at(enough)], **flags).run_dir

    evaluated = (run_dir / "checkpoints" / "best.safetensors").exists()
    agent = parl_algos.load(run_dir, checkpoint="best" if evaluated else "latest")
    print(f"mean return {parl_algos.evaluate(agent, env)['mean_return']:.0f}")
    print("exported", *export(agent, run_dir / "policy"))


if __name__ == "__main__":
    with exit_on_error():
        main()
