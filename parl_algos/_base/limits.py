"""The stated limits that several packages share. docs/limits.md lists every limit."""

MOST_COPIES = 2**20
MOST_EPISODES = 10**6
LONGEST_EPISODE = 100_000
MOST_REPEATS = 100_000
"""Of one piece of work inside an update, which no signal interrupts."""
