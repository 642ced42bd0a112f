"""What ``import gym`` finds under ``parl-algos run``."""

from parl_algos.compat.aliases import become_gym

if __name__ == "gym":
    become_gym()
