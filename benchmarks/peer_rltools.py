"""Time RLtools' TD3: ``peer_rltools.py ENV RANDOM_STEPS UNTIMED STEPS``. Runs in the peers' venv.

It has a script of its own, since it refuses to load beside PyTorch. It compiles at first use, and
needs OpenBLAS, as from Debian's ``libopenblas-dev``.
"""

import ctypes.util
import os
import sys
import tempfile
import time
from pathlib import Path


def main() -> None:
    """Print environment steps per second."""
    env, (random_steps, untimed, steps) = sys.argv[1], map(int, sys.argv[2:])
    if ctypes.util.find_library("openblas") is None:
        sys.exit("RLtools needs OpenBLAS for its speed. Run: apt install libopenblas-dev")
    # OpenBLAS does not know the newest CPUs, and would take slow kernels. It reads this on loading.
    if "avx512f" in Path("/proc/cpuinfo").read_text():
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    import gymnasium
    import rltools

    folder = tempfile.TemporaryDirectory()
    os.chdir(folder.name)  # MuJoCo writes a log into the working folder.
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
    for step in range(1, steps + 1):
        state.step()
        times[step] = time.perf_counter()
    print((steps - untimed) / (times[steps] - times[untimed]), flush=True)
    os._exit(0)  # Its module frees Python objects after the interpreter has gone.


if __name__ == "__main__":
    main()
