"""Operators in C++ that make a CPU fast, each beside the plain Paddle form that specifies it.

``csrc`` holds the C++, ``build`` compiles and keeps it, and ``native`` loads it and chooses
between the two forms at each call. On Windows, ``prebuilt`` stands in for the build. The other
modules hold the plain forms, and are what the rest of the package calls.
"""
