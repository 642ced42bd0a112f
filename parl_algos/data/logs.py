"""What training takes from a data set's rows: episodes, transitions, spaces and a held-out part."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, leaves, named_leaves, pack, take_rows
from parl_algos.data.experience import CLONE_ONLY, Experience
from parl_algos.errors import InputError

_MOST_CHOICES = 10
"""More whole numbers than this may as well be a quantity, such as a valve's percent."""
_WIDEST_CHOICE = 10_000
_MOST_COMPARED_COLUMNS = 1000


def episode_starts(rows: Experience) -> np.ndarray:
    """Return the number of each episode's first row."""
    return np.flatnonzero(np.append(True, rows.last[:-1]))


def episode_returns(rows: Experience) -> np.ndarray:
    """Return the sum of each episode's rewards, float64."""
    return np.add.reduceat(rows.reward.astype(np.float64), episode_starts(rows))


def is_transition(rows: Experience) -> np.ndarray:
    """Return bool ``[N]``: which rows have both a reward and a successor."""
    clone_only = dict(rows.extras).get(CLONE_ONLY)
    return np.ones(len(rows.reward), bool) if clone_only is None else ~clone_only


def transitions_of(rows: Experience, learner: str) -> Experience:
    """Return the rows that a critic can learn from.

    Raises:
        InputError: There are none. The message names the ``learner`` that needs them.
    """
    is_kept = is_transition(rows)
    if not is_kept.any():
        raise InputError(
            f"{learner} needs rewards, and the data set has none. Read the log with "
            f"{option('reward', 'COLUMN')}, or clone its actions with bc"
        )
    return select_rows(rows, is_kept)


def select_rows(rows: Experience, is_kept: np.ndarray) -> Experience:
    """Return some of consecutive rows. Traces stop before each row that is left out."""
    if is_kept.all():
        return rows
    last = rows.last | np.append(~is_kept[1:], True)
    return take_rows(rows._replace(last=last), is_kept)


def hold_out(rows: Experience, share: float) -> tuple[Experience, Experience | None]:
    """Split the rows into those to learn from and about a ``share`` that is held out, if any.

    Whole episodes are held out, since neighbouring rows are too alike to test each other. Of a
    single episode, its end is. The choice is the same for every seed.
    """
    count = len(rows.reward)
    episode = np.cumsum(np.append(False, rows.last[:-1]))
    episodes = int(episode[-1]) + 1
    if episodes == 1 or not share:
        is_held_out = np.arange(count) >= count - int(share * count)
    else:
        wanted = min(max(round(share * episodes), 1), episodes - 1)
        is_held_out = np.isin(episode, np.random.default_rng(0).permutation(episodes)[:wanted])
    if not is_held_out.any():
        return rows, None
    return select_rows(rows, ~is_held_out), select_rows(rows, is_held_out)


def observation_space_of(obs: Nest) -> Space:
    """Return a ``Box`` for each array ``[N, ...]``. Only flags and bytes get bounds."""
    return space_of_nest(pack(obs, [_readings(array) for _, array in named_leaves(obs)]))


def action_space_of(action: Nest) -> Space:
    """Return a ``Box`` of the actions' range or, for a few whole numbers, a discrete space.

    Raises:
        InputError: They could be either.
    """
    named = named_leaves(action, "action")
    return space_of_nest(pack(action, [_choices_or_range(name, array) for name, array in named]))


def space_of_nest(nest: Any) -> Space:
    """Return the space whose samples are like a nest of spaces. A dict keeps its order."""
    if isinstance(nest, dict):
        return spaces.Dict([(key, space_of_nest(part)) for key, part in nest.items()])
    if isinstance(nest, tuple):
        return spaces.Tuple([space_of_nest(part) for part in nest])
    return nest


def _readings(array: np.ndarray) -> spaces.Box:
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    dtype: Any = np.float64 if array.dtype == np.float64 else np.float32
    is_flag = ((array == 0) | (array == 1)).all(axis=0)
    if array.ndim > 2 and array.min() >= 0 and array.max() <= 1:  # The pixels of an image.
        is_flag = np.ones_like(is_flag)
    low = np.where(is_flag, 0, -np.inf).astype(dtype)
    high = np.where(is_flag, 1, np.inf).astype(dtype)
    return spaces.Box(low, high, array.shape[1:], dtype)


def _choices_or_range(name: str, array: np.ndarray) -> Space:
    columns = array.reshape(len(array), -1).astype(np.float64)
    low = columns.min(axis=0)
    high = columns.max(axis=0)
    is_whole = (columns % 1 == 0).all(axis=0)
    values = np.array([len(np.unique(column)) for column in columns.T[is_whole]], int)
    shape = array.shape[1:] or (1,)
    as_box = f"Box({_spell(low)}, {_spell(high)})"

    if not is_whole.all():
        if ((values > 1) & (values <= _MOST_CHOICES)).any():
            raise InputError(
                f"some columns of the data set's {name} are fractions, and others a few whole "
                "numbers. If any value between those will do, pass "
                f"{option('action_space', as_box)}. If not, give read_table the parts apart, as in "
                "action={'flow': 'flow', 'mode': 'mode'}"
            )
        return spaces.Box(np.float32(low).reshape(shape), np.float32(high).reshape(shape))

    start = low.astype(np.int64)
    sizes = (high - low + 1).astype(np.int64)
    is_one = array.shape[1:] in ((), (1,))
    if values.max() > _MOST_CHOICES or sizes.max() > _WIDEST_CHOICE:
        kind = "Discrete" if is_one else "MultiDiscrete"
        as_choice = f"{kind}({_spell(sizes)}, start={_spell(start)})"
        raise InputError(
            f"the data set's {name} has {values.max():,} different whole numbers, from "
            f"{low.min():g} to {high.max():g}, which may be a quantity or choices. Say which: "
            f"{option('action_space', as_box)} or {option('action_space', as_choice)}"
        )
    if is_one:
        return spaces.Discrete(sizes[0], start=start[0])
    return spaces.MultiDiscrete(sizes.reshape(shape), start=start.reshape(shape))


def _spell(numbers: np.ndarray) -> str:
    listed = ", ".join(f"{number:.7g}" for number in numbers)
    return listed if len(numbers) == 1 else f"[{listed}]"


def check_same_columns(logged: Nest, usual: Nest, owner: str) -> None:
    """Refuse observations ``[N, ...]`` of which two columns have changed places.

    That shows where each lies far from the ``owner``'s ``usual`` ones, ``[K, ...]``, and fits the
    other's. One that only lies far off may be a plant that starts cold. A part may be None there.
    """
    for (name, rows), theirs in zip(named_leaves(logged, "obs"), leaves(usual), strict=True):
        if (
            theirs is None
            or rows.ndim != 2
            or rows.dtype.kind != "f"
            or rows.shape[1] > _MOST_COMPARED_COLUMNS
        ):
            continue
        low, high = rows.min(axis=0), rows.max(axis=0)
        middle = np.median(theirs, axis=0)[:, None]
        outside = np.maximum(low - middle, middle - high)  # [their column, the logged column]
        is_far = outside.diagonal() > (high - low) / 2
        fits = (outside <= 0) & is_far[:, None] & is_far[None] & (high > low)
        for first, second in np.argwhere(fits & fits.T):
            raise InputError(
                f"the data set's {name}[{first}] runs from {low[first]:g} to {high[first]:g}, and "
                f"{name}[{second}] from {low[second]:g} to {high[second]:g}, but {owner} has about "
                f"{middle[first, 0]:g} and {middle[second, 0]:g} there. List the columns of "
                f"{option('obs')} in its order"
            )
