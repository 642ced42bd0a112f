"""Print every benchmark's table, and write the measurements as JSON."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import checks, cluster, experiments, races, replay, scaling, sharing, speed

PARTS = {
    "speed": speed,
    "races": races,
    "sharing": sharing,
    "checks": checks,
    "experiments": experiments,
    "scaling": scaling,
    "replay": replay,
    "cluster": cluster,
}


def main() -> None:
    """Run the parts that were asked for."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--peer-python", required=True, help="the Python of the peers' venv")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--work", nargs="+", choices=speed.WORK, default=list(speed.WORK))
    parser.add_argument("--runs", type=int, default=5, help="alternating runs of each contender")
    parser.add_argument("--out", type=Path, default=Path("bench.json"))
    flags = parser.parse_args()
    arguments = {
        "speed": (flags.peer_python, flags.work, flags.runs),
        "races": (flags.peer_python,),
        "sharing": (flags.runs,),
        "checks": (flags.runs,),
        "replay": (flags.peer_python,),
    }

    results = {}
    for name in flags.only:
        results[name] = PARTS[name].measure(*arguments.get(name, ()))
        print(PARTS[name].report(results[name]), end="\n\n", flush=True)
        flags.out.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {flags.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
