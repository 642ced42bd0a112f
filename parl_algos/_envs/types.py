"""Names for what environments take and return."""

from typing import Any, TypeAlias

Info: TypeAlias = dict[str, Any]
"""The dict that ``reset`` and ``step`` return."""

Options: TypeAlias = dict[str, Any] | None
"""The ``options`` of ``reset``."""
