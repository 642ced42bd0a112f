"""Five small tasks of the kind that users bring, in their natural units, each with a plain rule.

Only NumPy and Gymnasium are imported, so that the peers' venv can play them too.
"""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Policy = Callable[[np.ndarray], Any]
Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Task(gymnasium.Env):
    """An episode of at most ``horizon`` steps. A subclass gives its dynamics, and a rule."""

    horizon: int

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode."""
        super().reset(seed=seed)
        self.time = 0
        self._start()
        return np.float32(self._readings()), {}

    def step(self, action: Any) -> Step:
        """Take one action."""
        reward = self._act(action)
        self.time += 1
        is_out_of_time = self.time >= self.horizon
        return np.float32(self._readings()), float(reward), self._is_done(), is_out_of_time, {}

    @staticmethod
    def rule(obs: np.ndarray) -> Any:
        """Return what a practitioner's rule of thumb does."""
        raise NotImplementedError

    def _start(self) -> None:
        raise NotImplementedError

    def _act(self, action: Any) -> float:
        raise NotImplementedError

    def _readings(self) -> list[float]:
        raise NotImplementedError

    def _is_done(self) -> bool:
        return False


class Stock(Task):
    """A shop orders up to five pallets a day, which come two days later. The reward is in euros."""

    horizon = 56
    observation_space = spaces.Box(0, np.inf, (3,))  # Items in stock, items due, the weekday.
    action_space = spaces.Discrete(6)

    PALLET = 150
    DEMAND = (110, 100, 110, 130, 220, 340, 40)
    MARGIN = 4.0
    DELIVERY_FEE = 250.0
    STORAGE_A_NIGHT = 0.4

    @staticmethod
    def rule(obs: np.ndarray) -> int:
        """Below a reorder point of 400 items, order up to 800."""
        position = obs[0] + obs[1]
        return min(round((800 - position) / Stock.PALLET), 5) if position < 400 else 0

    def _start(self) -> None:
        self.stock = int(self.np_random.integers(200, 600))
        self.due = 0

    def _act(self, action: int) -> float:
        demand = self.np_random.poisson(self.DEMAND[self.time % 7] * self.np_random.gamma(25, 0.04))
        sold = min(demand, self.stock)
        left = self.stock - sold
        self.stock = left + self.due
        self.due = int(action) * self.PALLET
        fee = self.DELIVERY_FEE if action else 0.0
        return self.MARGIN * sold - self.STORAGE_A_NIGHT * left - fee

    def _readings(self) -> list[float]:
        return [self.stock, self.due, self.time % 7]


class Battery(Task):
    """A home battery buys and sells power for four days, in watts. The reward is in euros."""

    horizon = 96
    observation_space = spaces.Box(-np.inf, np.inf, (3,))  # Wh stored, euros a Wh, the hour.
    action_space = spaces.Box(-3000, 3000, (1,))

    CAPACITY = 10_000.0
    EFFICIENCY = 0.95  # Each way.

    @staticmethod
    def rule(obs: np.ndarray) -> list[float]:
        """Charge below 17 cents a kWh, and discharge above 23."""
        price = obs[1]
        return [3000.0 if price < 0.17e-3 else -3000.0 if price > 0.23e-3 else 0.0]

    def _start(self) -> None:
        self.energy = 0.0
        self.surprise = self.np_random.normal(0, 0.03e-3)

    def _act(self, action: np.ndarray) -> float:
        power = float(action[0])
        if power > 0:
            bought = min(power, (self.CAPACITY - self.energy) / self.EFFICIENCY)
            self.energy += bought * self.EFFICIENCY
        else:
            bought = max(power, -self.energy * self.EFFICIENCY)
            self.energy += bought / self.EFFICIENCY
        cost = bought * self._price()
        self.surprise = 0.9 * self.surprise + self.np_random.normal(0, 0.013e-3)
        return -cost

    def _readings(self) -> list[float]:
        return [self.energy, self._price(), self.time % 24]

    def _price(self) -> float:
        angle = 2 * math.pi * (self.time % 24 - 19) / 24
        return 0.2e-3 + 0.04e-3 * math.cos(angle) + 0.05e-3 * math.cos(2 * angle) + self.surprise


class Tank(Task):
    """A pump holds a tank at 2 m against a changing draw. The reward is minus the error in m."""

    horizon = 100
    observation_space = spaces.Box(0, np.inf, (3,))  # Pa at the bottom; the draw, the inflow, m³/s.
    action_space = spaces.Box(0, 0.02, (1,))

    AREA = 1.5
    SECONDS_A_STEP = 20
    TARGET = 2.0
    AIR_PRESSURE = 101_325
    PASCALS_A_METRE = 9810

    @staticmethod
    def rule(obs: np.ndarray) -> list[float]:
        """Pump the usual draw, and more in proportion to the error."""
        level = (obs[0] - Tank.AIR_PRESSURE) / Tank.PASCALS_A_METRE
        return [float(np.clip(0.008 + 0.1 * (Tank.TARGET - level), 0, 0.02))]

    def _start(self) -> None:
        self.level = self.np_random.uniform(1.3, 2.7)
        self.draw = self.np_random.uniform(0.003, 0.013)
        self.inflow = 0.008

    def _act(self, action: np.ndarray) -> float:
        self.inflow += 0.5 * (float(action[0]) - self.inflow)  # The pump takes time to follow.
        rise = (self.inflow - self.draw) * self.SECONDS_A_STEP / self.AREA
        self.level = min(max(self.level + rise, 0.0), 4.0)
        if self.np_random.random() < 0.1:
            self.draw = self.np_random.uniform(0.003, 0.013)
        return -abs(self.level - self.TARGET)

    def _readings(self) -> list[float]:
        return [self.AIR_PRESSURE + self.PASCALS_A_METRE * self.level, self.draw, self.inflow]


class Queue(Task):
    """A service rents 1 to 8 servers, minute by minute. The reward is minus the cost in dollars."""

    horizon = 120
    observation_space = spaces.Box(0, np.inf, (3,))  # Requests waiting, and a minute; servers.
    action_space = spaces.Discrete(8)

    SERVED_A_MINUTE = 6000
    LONGEST_QUEUE = 30_000
    RENT = 0.002
    START_UP = 0.002
    WAITING = 4e-7
    DROPPED = 2e-6

    @staticmethod
    def rule(obs: np.ndarray) -> int:
        """Rent enough servers for the arrivals and for half of the queue."""
        waiting, arrivals, _ = obs
        servers = math.ceil((arrivals + waiting / 2) / Queue.SERVED_A_MINUTE)
        return min(max(servers, 1), 8) - 1

    def _start(self) -> None:
        self.waiting = 0.0
        self.arrivals = self.np_random.uniform(8000, 32_000)
        self.servers = 4

    def _act(self, action: int) -> float:
        servers = int(action) + 1
        started = max(servers - self.servers, 0)
        self.servers = servers
        arrived = self.arrivals * self.np_random.uniform(0.8, 1.2)
        backlog = max(self.waiting + arrived - servers * self.SERVED_A_MINUTE, 0.0)
        self.waiting = min(backlog, self.LONGEST_QUEUE)
        drift = 0.05 * (20_000 - self.arrivals) + self.np_random.normal(0, 2500)
        self.arrivals = min(max(self.arrivals + drift, 2000.0), 42_000.0)
        rent = self.RENT * servers + self.START_UP * started
        delay = self.WAITING * self.waiting + self.DROPPED * (backlog - self.waiting)
        return -(rent + delay)

    def _readings(self) -> list[float]:
        return [self.waiting, self.arrivals, self.servers]


class Maze(Task):
    """A robot seeks the exit from anywhere in a maze. The reward is minus the seconds it takes."""

    horizon = 100
    # Millimetres: its place, and the free way to the north, east, south and west. Its heading.
    observation_space = spaces.Box(0, np.inf, (7,))
    action_space = spaces.Discrete(4)

    PLAN = (
        "#########",
        "#...#...#",
        "#.#.#.#.#",
        "#.#...#.#",
        "#.###.###",
        "#...#...#",
        "###.###.#",
        "#.....#E#",
        "#########",
    )
    CELL = 500
    SECONDS_A_MOVE = 2.5
    MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))

    @staticmethod
    def rule(obs: np.ndarray) -> int:
        """Keep the right hand on the wall."""
        free_ways = obs[2:6]
        heading = round(obs[6] / 90)
        turns = [(heading + turn) % 4 for turn in (1, 0, 3, 2)]
        return next(direction for direction in turns if free_ways[direction] > 0)

    def _start(self) -> None:
        floor = np.argwhere(np.array([list(row) for row in self.PLAN]) == ".")
        self.row, self.column = floor[self.np_random.integers(len(floor))].tolist()
        self.heading = 0

    def _act(self, action: int) -> float:
        self.heading = int(action)
        if self._free_cells(self.heading):
            down, right = self.MOVES[self.heading]
            self.row += down
            self.column += right
        return -self.SECONDS_A_MOVE

    def _readings(self) -> list[float]:
        cells = [self.column, self.row, *map(self._free_cells, range(4))]
        return [*(self.CELL * count for count in cells), 90 * self.heading]

    def _is_done(self) -> bool:
        return self.PLAN[self.row][self.column] == "E"

    def _free_cells(self, direction: int) -> int:
        down, right = self.MOVES[direction]
        count = 0
        while self.PLAN[self.row + (count + 1) * down][self.column + (count + 1) * right] != "#":
            count += 1
        return count


TASKS: dict[str, type[Task]] = {
    "stock": Stock,
    "battery": Battery,
    "tank": Tank,
    "queue": Queue,
    "maze": Maze,
}
STEPS = {"ppo": 200_000, "dqn": 100_000, "sac": 20_000}
"""The budgets of our default recipes, which the peer gets too."""


def algorithms_for(task: type[Task]) -> tuple[str, str]:
    """Return PPO, and the replay algorithm that the manual advises for the task's actions."""
    return "ppo", "dqn" if isinstance(task.action_space, spaces.Discrete) else "sac"


def score(task: type[Task], policy: Policy, seeds: range = range(100)) -> float:
    """Return the mean return of one episode for each seed."""
    env = task()
    total = 0.0
    for seed in seeds:
        obs, _ = env.reset(seed=seed)
        is_over = False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            total += reward
            is_over = terminated or truncated
    return total / len(seeds)
