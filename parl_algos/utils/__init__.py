"""The helpers that PARL programs take from ``parl.utils``, under the same names."""

from typing import Any

from parl_algos._base.messages import lacking as _lacking
from parl_algos.memory import ReplayMemory
from parl_algos.utils import logger, machine_info, summary, tensorboard, visualdl
from parl_algos.utils.csv_logger import CSVLogger
from parl_algos.utils.machine_info import get_gpu_count, get_ip_address, is_gpu_available
from parl_algos.utils.rl_utils import calc_discount_sum_rewards, calc_gae
from parl_algos.utils.scheduler import LinearDecayScheduler, PiecewiseScheduler
from parl_algos.utils.time_stat import TimeStat
from parl_algos.utils.utils import check_model_method
from parl_algos.utils.window_stat import WindowStat

__all__ = [
    "CSVLogger",
    "LinearDecayScheduler",
    "PiecewiseScheduler",
    "ReplayMemory",
    "TimeStat",
    "WindowStat",
    "calc_discount_sum_rewards",
    "calc_gae",
    "check_model_method",
    "get_gpu_count",
    "get_ip_address",
    "is_gpu_available",
    "logger",
    "machine_info",
    "summary",
    "tensorboard",
    "visualdl",
]


def __getattr__(name: str) -> Any:
    raise AttributeError(_lacking(f"parl.utils.{name}"))
