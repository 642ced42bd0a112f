"""Statistics of how long a block takes."""

import time

from parl_algos.utils.window_stat import _Window

__all__ = ["TimeStat"]


class TimeStat(_Window):
    """Times ``with`` blocks: ``mean``, ``min`` and ``max`` seconds of the last ``window_size``."""

    def __enter__(self) -> "TimeStat":
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._values.append(time.perf_counter() - self._began)
