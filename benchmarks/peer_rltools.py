"""Time RLtools, in the peers' venv: ``peer_rltools.py {td3,ppo} ENV RANDOM_STEPS UNTIMED STEPS``.

It has a script of its own, since it refuses to load beside PyTorch. It compiles at first use, and
needs OpenBLAS, as from Debian's ``libopenblas-dev``.
"""

import ctypes.util
import os
import sys
import tempfile
import time
from pathlib import Path

ROLLOUT = 2048


def main() -> None:
    """Print environment steps per second."""
    algo, env = sys.argv[1:3]
    random_steps, untimed, steps = map(int, sys.argv[3:])
    if ctypes.util.find_library("openblas") is None:
        sys.exit("RLtools needs OpenBLAS for its speed. Run: apt install libopenblas-dev")
    # OpenBLAS does not know the newest CPUs, and would take slow kernels. It reads this on loading.
    if "avx512f" in Path("/proc/cpuinfo").read_text():
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    if algo == "ppo":  # A second thread only slows its small products down.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import gymnasium
    import rltools

    folder = tempfile.TemporaryDirectory()
    os.chdir(folder.name)  # MuJoCo writes a log into the working folder.
    if algo == "ppo":
        steps_at_once = ROLLOUT
        module = rltools.PPO(
            lambda: gymnasium.make(env),
            enable_evaluation=False,
            N_ENVIRONMENTS=1,
            ON_POLICY_RUNNER_STEPS_PER_ENV=ROLLOUT,
            BATCH_SIZE=64,
            ACTOR_ACTIVATION_FUNCTION="FAST_TANH",
            CRITIC_ACTIVATION_FUNCTION="FAST_TANH",
        )
    else:
        steps_at_once = 1
        module = rltools.TD3(
            lambda: gymnasium.make(env),
            enable_evaluation=False,
            ACTOR_HIDDEN_DIM=256,
            CRITIC_HIDDEN_DIM=256,
            ACTOR_BATCH_SIZE=256,
            CRITIC_BATCH_SIZE=256,
            N_WARMUP_STEPS=random_steps,
        )
    state, times = module.State(0), {}
    for step in range(steps_at_once, steps + 1, steps_at_once):
        state.step()
        times[step] = time.perf_counter()
    print((steps - untimed) / (times[steps] - times[untimed]), flush=True)
    os._exit(0)  # Its module frees Python objects after the interpreter has gone.


if __name__ == "__main__":
    main()
