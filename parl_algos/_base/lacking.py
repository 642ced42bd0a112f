"""The words for a PARL name that this package does not have."""


def lacking(name: str) -> str:
    """Return the message for a dotted name, such as ``parl.utils.kill_process``."""
    return (
        f'parl-algos does not provide {name}. The manual\'s page "Coming from PARL" lists the '
        "PARL names that it has."
    )
