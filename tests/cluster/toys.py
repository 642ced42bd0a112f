"""Environments for collectors in other processes, and a way to see which processes remain."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

LIMIT = 10


class Marked(gymnasium.Env):
    """Its reward names the episode, ``pid * 1000 + number``, and its observation never changes.

    So nothing but ``last`` can tell a memory where an episode ends. After ``after`` steps the
    ``fault`` strikes: in every process, or with ``once``, a path, only in the first to get there.
    """

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, fault=None, after=0, once=None):
        self.fault, self.after, self.once = fault, after, once
        self.episode = self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.zeros(2, np.float32), {"unpicklable": (i for i in ())}

    def step(self, action):
        self.steps, self.t = self.steps + 1, self.t + 1
        if self.fault and self.steps > self.after and self._is_due():
            if self.fault == "raise":
                raise KeyError("gear")
            if self.fault == "hang":
                subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
                os.write(1, b"hanging\n")  # Two collectors' prints could merge into one line.
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL)
        reward = os.getpid() % 10_000 * 1000 + self.episode
        return np.zeros(2, np.float32), float(reward), False, self.t == LIMIT, {}

    def _is_due(self):
        try:
            if self.once:
                Path(self.once).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def survivors(processes, seconds=30):
    """Return those of ``processes`` that still run after they have had time to end."""

    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left
