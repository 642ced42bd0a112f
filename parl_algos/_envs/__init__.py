"""What ``make_env`` is built from. No Paddle here."""
