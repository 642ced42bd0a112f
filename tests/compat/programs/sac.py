import gym
import paddle
from control import SETTINGS, ControlAgent, train
from networks import Gaussian
from parl.algorithms import SAC
from parl.env import ActionMappingWrapper, CompatWrapper


class SamplingAgent(ControlAgent):
    def sample(self, obs):
        action, _ = self.alg.sample(paddle.to_tensor(obs.reshape(1, -1)))
        return action.cpu().numpy()[0]


if __name__ == "__main__":
    env = CompatWrapper(gym.make("Steer-v0"))
    env.seed(0)
    train(SamplingAgent(SAC(Gaussian(1, 1), alpha=0.05, **SETTINGS)), ActionMappingWrapper(env))
