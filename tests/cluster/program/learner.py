"""The learner of a distributed A2C, as PARL users write it."""

import json
import os

import numpy as np
import paddle
import parl
from actor import Actor, CartAgent


@parl.remote_class
class Reporter:
    def __init__(self):
        super(Reporter, self).__init__()  # noqa: UP008  (old code names its class)

    def report(self):
        return parl.Model.__name__, os.getpid()


if __name__ == "__main__":
    parl.connect("localhost:8010")
    paddle.seed(0)
    agent, actors, lengths = CartAgent(), [Actor(seed) for seed in range(2)], []
    name, pid = Reporter().report()
    while len(lengths) < 200 and np.mean(lengths[-10:] or 0) < 80:
        for actor in actors:
            actor.set_weights(agent.get_weights())
        batches = [future.get() for future in [actor.sample() for actor in actors]]
        agent.learn(*map(np.concatenate, zip(*batches, strict=True)))
        lengths += [len(batch[0]) for batch in batches]
    print(json.dumps({"lengths": lengths, "name": name, "remote": pid != os.getpid()}))
