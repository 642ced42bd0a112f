"""Train, each time in a fork that is killed at one kind of moment. ``test_kills`` runs this."""

import os
import signal
import sys
import traceback
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv

import parl_algos
from parl_algos.run import train  # noqa: F401  (imported once, before the forks)
from parl_algos.run.store import metrics

SETTINGS = {
    "steps": 2400,
    "num_envs": 4,
    "checkpoint_every": 600,
    "eval_every": 800,
    "eval_episodes": 2,
    "progress": False,
}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def before_call(owner, name, number, applies=lambda *_: True, last_act=die):
    """Be killed just before the ``number``-th call of those to which it ``applies``."""
    original, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        if applies(*arguments):
            calls.append(None)
            if len(calls) == number:
                last_act(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, counted)


def half_written(log, data):
    log._file.write(data[:-3])
    log._file.flush()
    die()


def writing(file_name, number, containing=b""):
    def applies(log, data):
        return log.name.startswith(file_name) and containing in data

    return lambda: before_call(metrics._Log, "_write", number, applies, half_written)


def renaming(file_name, number):
    return lambda: before_call(os, "replace", number, lambda _, to: file_name in Path(to).name)


def closing_evaluation(number):
    # The first two copies to be closed are those that a run tries before it starts.
    return lambda: before_call(CartPoleEnv, "close", 2 + 2 * number)


MOMENTS = {
    "unbroken": lambda: None,
    "collecting": lambda: before_call(CartPoleEnv, "step", 1500),
    "saving-the-first": renaming("step-", 1),
    "saving": renaming("step-", 3),
    "saving-the-last": renaming("step-", 5),
    "pruning-the-last": lambda: before_call(Path, "unlink", 3, lambda p: "step-" in p.name),
    "evaluating": closing_evaluation(1),
    "evaluating-the-last": closing_evaluation(3),
    "saving-the-best": renaming("best", 1),
    "writing-episodes": writing("metrics", 40),
    "writing-scalars": writing("events", 2, b"loss/"),
    "writing-the-last-score": writing("events", 3, b"eval/"),
    "writing-the-last-row": writing("evaluations", 3),
}

if __name__ == "__main__":
    for moment, arrange in MOMENTS.items():
        if not os.fork():
            try:
                arrange()
                parl_algos.train(
                    "a2c", "CartPole-v1", run_dir=f"{sys.argv[1]}/{moment}", **SETTINGS
                )
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(moment, os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
