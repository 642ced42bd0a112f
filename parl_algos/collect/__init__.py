"""Step environments with an agent, and feed it what happens."""

from parl_algos.collect.collector import Collector, CollectorError, Episode, Feed, OfflineFeed

__all__ = ["Collector", "CollectorError", "Episode", "Feed", "OfflineFeed"]
