"""Spell an evaluation's result for people."""

from collections.abc import Mapping
from typing import Any


def describe_scores(scores: Mapping[str, Any]) -> str:
    """Return the mean return, its deviation, and any agents' returns and success rate."""
    text = f"return {scores['mean_return']:.2f} +/- {scores['std_return']:.2f}"
    if "agent_returns" in scores:
        each = ", ".join(f"{name} {mean:.2f}" for name, mean in scores["agent_returns"].items())
        text = f"{text} ({each})"
    return f"{text}, success {scores['success_rate']:.0%}" if "success_rate" in scores else text
