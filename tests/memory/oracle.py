"""A replay memory made of plain lists, and streams of steps to feed it and the real one."""

import copy

import numpy as np

from parl_algos._base.nest import leaves, map_nest
from parl_algos.data import ArraySpec, Experience

OBS_SPEC = {
    "stack": ArraySpec((3, 4, 8), np.uint8),
    "clock": (ArraySpec((), np.int64), ArraySpec(2, np.float32)),
}


def same(left, right):
    pairs = list(zip(leaves(left), leaves(right), strict=True))
    return all(
        (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        for a, b in ((np.asarray(a), np.asarray(b)) for a, b in pairs)
    )


def stack(rows):
    return map_nest(lambda *parts: np.stack(parts), *rows)


def row_of(batch, index):
    return map_nest(lambda leaf: leaf[index], batch._replace(extras=()))


def counting(values, last=False):
    """Return consecutive steps whose observation and reward are ``values``."""
    obs = np.asarray(values, np.float32)[:, None]
    ends = np.broadcast_to(last, len(obs))
    return Experience(obs, -obs, obs[:, 0], np.ones(len(obs), np.float32), obs + 1, ends)


def rewards(memory):
    return memory.sample_batch_by_index(np.arange(len(memory)))[2].tolist()


class Streams:
    """Steps with every kind of ending and of frame. A row's action is its serial number."""

    def __init__(self, rng, writers):
        self.rng, self.serial = rng, 0
        self.now = [self.observe() for _ in range(writers)]

    def observe(self, before=None):
        frames = self.rng.integers(256, size=(3, 4, 8), dtype=np.uint8)
        if before is not None and self.rng.random() < 0.8:
            frames[:-1] = before["stack"][1:]
        clock = np.int64(self.rng.integers(2**62)), self.rng.random(2, np.float32)
        return {"stack": frames, "clock": clock}

    def step(self, writer, discounts=(1.0,)):
        obs, luck = self.now[writer], self.rng.random()
        next_obs = self.now[writer] = self.observe(obs)
        terminal, truncated = luck < 0.08, 0.05 < luck < 0.15
        if 0.02 < luck < 0.2:  # Above 0.15, nothing but the jump says that the episode ended.
            self.now[writer] = self.observe()
        elif luck < 0.23:
            self.now[writer] = {**next_obs, "stack": self.observe()["stack"]}
        self.serial += 1
        discount = np.float32(0 if terminal else self.rng.choice(discounts))
        reward = np.float32(self.rng.normal())
        return Experience(
            obs, np.int32(self.serial), reward, discount, next_obs, np.bool_(truncated)
        )


class ListMemory:
    def __init__(self, max_size, writers):
        self.room = [len(part) for part in np.array_split(range(max_size), writers)]
        self.history = [[] for _ in range(writers)]

    def append(self, row, writer):
        rows = self.history[writer]
        if rows and not same(rows[-1].next_obs, row.obs):
            rows[-1] = rows[-1]._replace(last=np.True_)
        rows.append(copy.deepcopy(row._replace(last=row.last | (row.discount == 0))))

    def lanes(self):
        return [rows[-room:] for rows, room in zip(self.history, self.room, strict=True)]

    def n_step(self, n, gamma):
        found = {}
        for rows in self.lanes():
            for start, row in enumerate(rows):
                reward, weight = 0.0, 1.0
                for final in rows[start : start + n]:
                    reward += weight * float(final.reward)
                    discount = weight * float(final.discount)
                    weight = discount * gamma
                    if final.last:
                        break
                found[int(row.action)] = row._replace(
                    reward=reward, discount=discount, next_obs=final.next_obs, last=final.last
                )
        return found

    def windows(self, length):
        runs = [
            rows[i : i + length] for rows in self.lanes() for i in range(len(rows) - length + 1)
        ]
        return {int(run[0].action): run for run in runs if not any(row.last for row in run[:-1])}

    def episodes(self):
        found = {}
        for rows, room in zip(self.history, self.room, strict=True):
            start = 0
            for index, row in enumerate(rows):
                if row.last:
                    if start >= len(rows) - room:
                        found[int(rows[start].action)] = rows[start : index + 1]
                    start = index + 1
        return found
