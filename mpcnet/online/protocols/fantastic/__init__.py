"""`fantastic4`: four parties, of which one may cheat (Dalskov, Escudero and Keller, 2021)."""

from mpcnet.online.protocols.fantastic.checks import Checks
from mpcnet.online.protocols.fantastic.protocol import Fantastic

__all__ = ["Checks", "Fantastic"]
