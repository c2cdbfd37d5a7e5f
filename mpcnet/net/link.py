"""The description of a network link, and its text form."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import permutations

from mpcnet.errors import ConfigError

MAX_ROUND_TRIP = 10.0
MIN_BANDWIDTH, MAX_BANDWIDTH = 1e3, 1e12

_FORMS = (
    "use loopback, lan, wan, or a round trip and a bandwidth, "
    "as in 80ms,50mbit or 80ms,50mbit,jitter=5ms"
)
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})\s*"
_TIME = re.compile(r"(?:(rtt|jitter)\s*[=:]?\s*)?" + _NUMBER + r"([muµ]?)s(?:ec)?", re.I)
# A capital B alone stands for bytes, so it is not taken for bits.
_RATE = re.compile(_NUMBER + r"([kmgt]?)(?:bits?(?:/s)?|(?-i:b)(?:ps|/s))", re.I)
_LARGER = {"t": 12, "g": 9, "m": 6, "k": 3, "": 0}
_SMALLER = {"": 0, "m": -3}


@dataclass(frozen=True)
class Link:
    """`round_trip` is in seconds, and `bandwidth` in bits per second each way.

    Each one-way delay is drawn evenly from half the round trip ± `jitter` seconds. `Link()` is
    loopback, the only link of unlimited bandwidth.
    """

    round_trip: float = 0.0
    bandwidth: float = math.inf
    jitter: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.round_trip <= MAX_ROUND_TRIP:
            raise ConfigError(f"a link's round trip must be from 0 to {MAX_ROUND_TRIP:g} s")
        if not 0 <= self.jitter <= self.round_trip / 2:
            raise ConfigError("a link's jitter must be from 0 to half of its round trip")
        unlimited = self.bandwidth == math.inf and not self.round_trip
        if not unlimited and not MIN_BANDWIDTH <= self.bandwidth <= MAX_BANDWIDTH:
            raise ConfigError("a link's bandwidth must be from 1 kbit/s to 1 Tbit/s")

    @classmethod
    def parse(cls, text: str) -> "Link":
        """The link that `text` names. Order, spaces and letter case do not matter."""
        try:
            if not isinstance(text, str):
                raise ConfigError("it must be text")
            return _parse(text)
        except ConfigError as error:
            raise ConfigError(f"cannot use the network {text!r:.80}: {error}; {_FORMS}") from None

    def shared_by(self, workers: int) -> "Link":
        """Each worker's part of the link of their party."""
        return replace(self, bandwidth=max(self.bandwidth / workers, MIN_BANDWIDTH))

    def __str__(self) -> str:
        for name, link in _NAMED.items():
            if link == self:
                return name
        prefix = next((p for p, power in _LARGER.items() if self.bandwidth >= 10**power), "")
        rate = _digits(self.bandwidth / 10 ** _LARGER[prefix])
        jitter = f",jitter={_digits(self.jitter * 1e3)}ms" if self.jitter else ""
        return f"{_digits(self.round_trip * 1e3)}ms,{rate}{prefix}bit{jitter}"


LOOPBACK = Link()
_NAMED = {"loopback": LOOPBACK, "lan": Link(0.001, 10e9), "wan": Link(0.04, 200e6)}

Links = Link | Mapping[tuple[int, int], Link] | None


def directions(links: Links, parties: int) -> dict[tuple[int, int], Link]:
    """The link from each sender to each receiver, leaving out those that are loopback."""
    pairs = list(permutations(range(parties), 2))
    if not isinstance(links, Mapping):
        links = dict.fromkeys(pairs, LOOPBACK if links is None else links)
    for pair, link in links.items():
        if pair not in pairs:
            raise ConfigError(f"a link joins two of the ids 0 to {parties - 1}, and not {pair!r}")
        if not isinstance(link, Link):
            raise ConfigError(f"{link!r:.80} is not a Link; make one with `Link.parse`")
    both = {(b, a): link for (a, b), link in links.items()} | dict(links)
    return {pair: both[pair] for pair in pairs if both.get(pair, LOOPBACK) != LOOPBACK}


def _parse(text: str) -> Link:
    fields: dict[str, float] = {}
    for part in filter(None, map(str.strip, text.split(","))):
        if named := _NAMED.get(part.lower()):
            found = {"round_trip": named.round_trip, "bandwidth": named.bandwidth}
        elif match := _TIME.fullmatch(part):
            key = "jitter" if (match[1] or "").lower() == "jitter" else "round_trip"
            found = {key: float(f"{match[2]}e{_SMALLER.get(match[3].lower(), -6)}")}
        elif match := _RATE.fullmatch(part):
            found = {"bandwidth": float(f"{match[1]}e{_LARGER.get(match[2].lower(), 3)}")}
        else:
            raise ConfigError(f"{part!r:.40} is not a name, a time, or a rate in bits")
        if twice := sorted(found.keys() & fields.keys()):
            raise ConfigError(f"it gives the {twice[0].replace('_', ' ')} twice")
        fields |= found
    for key in ("round_trip", "bandwidth"):
        if key not in fields:
            raise ConfigError(f"it lacks the {key.replace('_', ' ')}")
    return Link(**fields)


def _digits(value: float) -> str:
    return f"{value:.9f}".rstrip("0").rstrip(".")
