"""PPO's rate on CartPole with the kernels, over that on plain Paddle. This runs on Windows too.

python -m benchmarks.tapes
"""

import os
import tempfile
from statistics import median

import parl_algos
from parl_algos.core import kernel_status
from parl_algos.run import Run

ROUNDS = 3
STEPS = 4000


def steps_per_second(is_tuned: bool) -> float:
    """Train on one core, and time all but the first update, in which the losses are traced."""
    os.environ["PARL_ALGOS_TUNE"] = str(int(is_tuned))
    marks: list[tuple[int, float]] = []

    def mark(run: Run) -> None:
        marks.append((run.step, run.seconds))

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"eval_every": 0, "progress": False, "run_dir": folder}
        parl_algos.train("ppo", "CartPole-v1", steps=STEPS, threads=1, callbacks=mark, **quiet)
    (first_step, start), (last_step, end) = marks[0], marks[-1]
    return (last_step - first_step) / (end - start)


if __name__ == "__main__":
    print(kernel_status())
    ratios = [steps_per_second(True) / steps_per_second(False) for _ in range(ROUNDS)]
    print(f"{median(ratios):.1f} times plain Paddle ({min(ratios):.1f} to {max(ratios):.1f})")
