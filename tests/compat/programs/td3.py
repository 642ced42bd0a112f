import argparse

import gym
import parl
from control import SETTINGS, ControlAgent, train
from networks import TwinCritics
from parl.env import ActionMappingWrapper, CompatWrapper
from parl.utils import logger

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--policy_freq", type=int, required=True)
    args = parser.parse_args()
    logger.set_dir("./train_log/td3")
    env = ActionMappingWrapper(CompatWrapper(gym.make("Steer-v0")))
    env.seed(0)
    algorithm = parl.algorithms.TD3(TwinCritics(1, 1), policy_freq=args.policy_freq, **SETTINGS)
    train(ControlAgent(algorithm), env)
