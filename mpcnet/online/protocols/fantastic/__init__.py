"""`fantastic4`: Fantastic Four, by Dalskov, Escudero and Keller (2021).

It has four parties with an honest majority, and is secure with abort against one malicious party.
"""

from mpcnet.online.protocols.fantastic.checks import Checks
from mpcnet.online.protocols.fantastic.protocol import Fantastic

__all__ = ["Checks", "Fantastic"]
