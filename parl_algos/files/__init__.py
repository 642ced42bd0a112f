"""Versioned, atomic files of arrays and JSON. Internal: the formats are the interface."""
