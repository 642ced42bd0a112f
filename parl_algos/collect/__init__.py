"""Step environments with an agent, and feed it what happens."""

from parl_algos.collect.collector import Collector, CollectorError, Feed, OfflineFeed
from parl_algos.collect.episodes import Episode

__all__ = ["Collector", "CollectorError", "Episode", "Feed", "OfflineFeed"]
