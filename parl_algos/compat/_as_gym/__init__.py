"""A folder for ``sys.path``, in which ``gym`` is Gymnasium."""
