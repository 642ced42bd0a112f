"""``python -m parl_algos``."""

from parl_algos.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
