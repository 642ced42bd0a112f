"""``ray start``, without its reports and probes: ``python -m parl_algos.cluster FLAGS``."""

import argparse

from parl_algos.cluster.private_cluster import start_node
from parl_algos.errors import UserError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m parl_algos.cluster",
        description="Start a node of a Ray cluster that contacts only the addresses you name.",
        epilog="Every other flag is one of `ray start`, such as --head, --address or --block.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--node-ip-address",
        required=True,
        metavar="IP",
        help="This machine's address, as the other nodes reach it.",
    )
    own, others = parser.parse_known_args()
    try:
        start_node(own.node_ip_address, others)
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
