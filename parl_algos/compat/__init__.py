"""Run programs that were written for PARL, and load the real PARL on today's Paddle."""

from parl_algos.compat.loader import load_parl
from parl_algos.compat.script import run_script

__all__ = ["load_parl", "run_script"]
