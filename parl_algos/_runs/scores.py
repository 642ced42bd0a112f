"""Spell an evaluation's result for people."""

from collections.abc import Mapping
from typing import Any


def describe_scores(scores: Mapping[str, Any]) -> str:
    """Return the mean return, its deviation, and any agents' returns, success rate and infos."""
    text = f"return {scores['mean_return']:.2f} +/- {scores['std_return']:.2f}"
    if "agent_returns" in scores:
        each = ", ".join(f"{name} {mean:.2f}" for name, mean in scores["agent_returns"].items())
        text += f" ({each})"
    if "success_rate" in scores:
        text += f", success {scores['success_rate']:.0%}"
    for name, mean in scores.items():
        if name.startswith("info/"):
            text += f", {name} {mean:.4g}"
    return text
