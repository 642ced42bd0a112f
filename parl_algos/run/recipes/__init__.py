"""Settings, and how they become an agent. ``--help`` reads them without Paddle."""
