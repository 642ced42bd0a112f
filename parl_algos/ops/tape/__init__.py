"""Trace a pure function of tensors once with Paddle, and replay it as one native call.

``tracer`` runs it on the stand-ins of ``purity``, which refuse unknown code and note all it reads.
``operations`` turns Paddle's trace, and its gradient, into a ``graph`` of a few primitives.
``plan`` lays that out as the steps of a tape, for ``kernels/csrc/tape.cc``. ``tapes`` keeps the
results, and holds them to eager Paddle.
"""
