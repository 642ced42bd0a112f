"""A folder for ``sys.path``, in which ``parl`` is this package."""
