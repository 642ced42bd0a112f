"""Holds no names: the stored formats are the interface, and the manual describes them."""
