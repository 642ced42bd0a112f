"""The ``parl-algos`` command."""

from parl_algos.cli.parser import exit_on_error, main

__all__ = ["exit_on_error", "main"]
