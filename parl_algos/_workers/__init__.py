"""The one way to call into another process."""
