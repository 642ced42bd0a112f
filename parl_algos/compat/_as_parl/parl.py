"""What ``import parl`` finds under ``parl-algos run``."""

from parl_algos.compat.aliases import become_parl

if __name__ == "parl":
    become_parl()
