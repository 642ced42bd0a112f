"""Train in forks that are killed at random moments, each resuming the last. For ``test_parts``."""

import itertools
import os
import random
import signal
import sys
import threading
import traceback
from pathlib import Path

import parl_algos
from parl_algos.memory import parts
from parl_algos.run import train  # noqa: F401  (imported once, before the forks)

SETTINGS = {
    "steps": 400,
    "num_envs": 2,
    "memory_size": 130,
    "checkpoint_every": 30,
    "warmup_steps": 20,
    "updates_per_step": 0.1,
    "batch_size": 8,
    "hidden_sizes": 4,
    "n_step": 3,
    "priority_exponent": 0.6,
    "eval_every": 0,
    "progress": False,
}
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def at_file_operation(number):
    """Be killed just before the ``number``-th thing that is done to a checkpoint or a part."""
    operations = itertools.count(1)

    def hook(event, arguments):
        counts = event in FILE_EVENTS and "checkpoints" in str(arguments[0])
        if counts and next(operations) == number:
            die()

    sys.addaudithook(hook)
    return []


def after_update(number, seconds):
    """Be killed some time after the ``number``-th update, whatever is under way then."""
    updates = itertools.count(1)

    def callback(run):
        if next(updates) == number:
            threading.Timer(seconds, die).start()

    return [callback]


def live(run_dir, arrange, *arguments):
    """Train or resume in a fork, and return its exit code."""
    if not os.fork():
        try:
            options = {"resume": (run_dir / "config.json").exists(), **SETTINGS}
            callbacks = arrange(*arguments)
            parl_algos.train("td3", "Pendulum-v1", run_dir=run_dir, callbacks=callbacks, **options)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(int(sys.argv[2]))
    parts._PART_BYTES = 500  # So that a checkpoint writes several parts.
    codes = [live(folder / "unbroken", list)]
    while len(codes) == 1 or codes[-1] == -signal.SIGKILL:
        if rng.random() < 0.7:
            moment = at_file_operation, rng.randint(1, 90)
        else:
            moment = after_update, rng.randint(1, 20), rng.uniform(0, 0.02)
        codes.append(live(folder / "killed", *moment))
    print(*codes)
