"""Learn to heat three tanks while they run, from a control loop of one's own for each."""

import argparse
import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from gymnasium import spaces

import parl_algos

READINGS = spaces.Box(273, 400, (2,))  # The tank's temperature and the one wanted, in kelvin.
POWER = spaces.Box(0, 6000, (1,))  # Watts.
BATCH_LENGTH = 50
LAB_DELAY = 5


class Tank:
    """Stands in for the hardware. It has no reset or step for a library to call."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def fill(self):
        self.kelvin, self.wanted = self.rng.uniform(310, 340, 2)

    def read(self):
        return [self.kelvin, self.wanted]

    def heat(self, watts):
        self.kelvin += 0.001 * float(watts[0]) - 0.1 * (self.kelvin - 293)


def control(learner, number):
    tank = Tank(number)
    at_the_lab = collections.deque()
    while not learner.finished:
        tank.fill()
        for minute in range(1, BATCH_LENGTH + 1):
            decision = learner.ask(tank.read(), stream=number)
            tank.heat(decision.action)
            reward = -abs(tank.kelvin - tank.wanted)
            at_the_lab.append((decision.id, reward, tank.read(), False, minute == BATCH_LENGTH))
            if len(at_the_lab) > LAB_DELAY:
                learner.tell(*at_the_lab.popleft())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run-dir", default="runs/tanks")
    parser.add_argument("--steps", type=int, default=4000)
    options = {"num_envs": 3, "gamma": 0.9, "resume": "auto", **vars(parser.parse_args())}
    learner = parl_algos.Learner("sac", READINGS, POWER, **options)
    with learner, ThreadPoolExecutor() as threads:
        list(threads.map(control, [learner] * 3, range(3)))
    tank = Tank(seed=9)
    tank.fill()
    for _ in range(BATCH_LENGTH):
        tank.heat(learner.agent.predict(tank.read()))
    print(f"a new tank ends {abs(tank.kelvin - tank.wanted):.1f} K from the temperature wanted")
