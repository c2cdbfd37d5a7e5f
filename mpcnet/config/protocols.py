"""The protocols, and the parties and preprocessing that each needs."""

from mpcnet.errors import ConfigError

MAX_PROCESSES = 32  # of a run on one machine, the dealer included
EXACT_PARTIES = {"replicated": 3, "fantastic4": 4}  # these need no preprocessing


def check_protocol(protocol: str, preprocessing: str | None, parties: int) -> None:
    """Refuse a protocol that cannot run with this preprocessing and so many computing parties."""
    if protocol == "paillier":
        raise ConfigError(
            "paillier has no shared tensors, so it runs no program or workload; use replicated or "
            "additive, or see `mpcnet init DIR --protocol paillier` for its split network"
        )
    if protocol not in (*EXACT_PARTIES, "additive", "emulated"):
        raise ConfigError(
            f"the protocol is replicated, additive, fantastic4 or emulated, not {protocol!r}"
        )
    if preprocessing not in (None, "dealer", "ot"):
        raise ConfigError(f"the preprocessing is dealer or ot, not {preprocessing!r}")
    if protocol in EXACT_PARTIES and preprocessing:
        raise ConfigError(f"{protocol} uses no preprocessing; leave it out, or use additive")
    if (needed := EXACT_PARTIES.get(protocol, parties)) != parties:
        raise ConfigError(
            f"{protocol} needs exactly {needed} parties, not {parties}; use {needed}, or additive"
        )
    if protocol == "additive" and not preprocessing:
        raise ConfigError("additive needs preprocessing='ot', or 'dealer', which adds a dealer")
    most = MAX_PROCESSES - (preprocessing == "dealer")
    if not 2 <= parties <= most:
        raise ConfigError(f"{protocol} needs 2 to {most} computing parties, not {parties}")
