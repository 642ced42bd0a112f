"""In the style from before gym 0.26: the environment is seeded, and gives four values unasked."""

import gym
from control import SETTINGS, ControlAgent, train
from networks import OneCritic
from parl.algorithms import DDPG
from parl.env.continuous_wrappers import ActionMappingWrapper

if __name__ == "__main__":
    env = gym.make("Steer-v0")
    env.seed(0)
    train(ControlAgent(DDPG(OneCritic(1, 1), **SETTINGS)), ActionMappingWrapper(env))
