"""Ray as a host of workers: starting it, joining it, and its actors."""
