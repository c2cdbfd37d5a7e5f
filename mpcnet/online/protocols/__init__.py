"""The protocols, behind one interface."""

from mpcnet.errors import ConfigError
from mpcnet.net import Channel
from mpcnet.online.protocols.additive import Additive
from mpcnet.online.protocols.base import Protocol
from mpcnet.online.protocols.emulated import Emulated
from mpcnet.online.protocols.fantastic import Fantastic
from mpcnet.online.protocols.replicated import Replicated
from mpcnet.preproc.dealer import DealerSource
from mpcnet.preproc.source import Source


def start(channel: Channel, name: str, dealer: int | None = None) -> Protocol:
    """Set up a protocol among the channel's group. With no dealer, `additive` uses transfers."""
    if name == "emulated":
        return Emulated(channel)
    if name == "replicated" and channel.group == (0, 1, 2) and dealer is None:
        return Replicated(channel)
    if name == "fantastic4" and channel.group == (0, 1, 2, 3) and dealer is None:
        return Fantastic(channel)
    if name == "additive" and len(channel.group) >= 2 and dealer not in channel.group:
        return Additive(channel, on_the_fly(channel, dealer))
    raise ConfigError(
        f"cannot run protocol {name!r} among {len(channel.group)} parties: replicated takes "
        "exactly three, fantastic4 four, and additive two or more, none of which may be its dealer"
    )


def on_the_fly(channel: Channel, dealer: int | None) -> Source:
    """Correlated randomness from the dealer, or else from oblivious transfer."""
    if dealer is not None:
        return DealerSource(channel, dealer)
    from mpcnet.preproc.ot import OtSource  # other runs need not load its kernels

    return OtSource(channel)
