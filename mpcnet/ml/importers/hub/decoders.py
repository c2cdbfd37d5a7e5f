"""What the language models share: causal attention, a cache of keys and values, and the head."""

from typing import Any

import numpy as np

from mpcnet.ml import generation, nn
from mpcnet.ml.functions.activations import one_hot
from mpcnet.ml.importers.hub import blocks
from mpcnet.ml.importers.hub.configs import Causal
from mpcnet.ml.importers.hub.layers import Headed, Linear, Logits, learning
from mpcnet.online import Tensor


def look_up(layer: nn.Embedding, ids: Any) -> Any:
    """One token is multiplied by the whole table, so that a protocol masks that only once."""
    if isinstance(ids, Tensor) and ids.shape[1] == 1 and not learning(layer.weight):
        return one_hot(ids, layer.num_embeddings) @ layer.weight
    return layer(ids)


def earlier(present: Any, count: int, window: int | None = None) -> Any:
    """The keys that each of the last `count` tokens sees: those not after it, within the window."""
    places = np.arange(present.shape[1])
    behind = places[-count:, None] - places
    return present[:, None, None] & ((behind >= 0) & (behind < (window or len(places))))


class Decoder(blocks.TextTrunk):
    """It has no token types, and ignores `token_type_ids`."""

    config: Causal

    def decode(self, ids: Any, present: Any, caches: list[list[Any]] | None = None) -> Any:
        """The tokens' states. With `caches`, which `present` covers too, only the last one's."""
        raise NotImplementedError

    def states(self, ids: Any, present: Any, types: Any, kept: slice) -> Any:
        return self.decode(ids, present)


class LanguageModel(Headed, generation.Generator):
    """A tied head has no weight of its own, as in the files that transformers saves."""

    def __init__(self, trunk: Decoder, decoding: generation.Decoding) -> None:
        super().__init__((config := trunk.config).prefix, trunk)
        self.positions, self.end_tokens = config.positions, config.end_tokens
        self.decoding = decoding
        head = Linear(config.stack().width, config.vocab_size, bias=False)
        self.lm_head = None if config.tie_word_embeddings else head

    def _logits(self, states: Any) -> Any:
        if self.lm_head is not None:
            return self.lm_head(states)
        table = getattr(self.base_model, self.base_model.config.table).weight
        return (table @ states.reshape(-1, states.shape[-1]).T).T.reshape(*states.shape[:-1], -1)

    def forward(self, *inputs: Any, **named: Any) -> Logits:
        return Logits(self._logits(self.base_model(*inputs, **named)[0]))

    def begin(self, input_ids: Any, attention_mask: Any) -> tuple[Any, Any, generation.Step]:
        trunk: Decoder = self.base_model
        caches: list[list[Any]] = [[] for _ in range(trunk.config.stack().depth)]
        ids, present = trunk.checked(input_ids, attention_mask)
        return ids, present, lambda new, seen: self._logits(trunk.decode(new, seen, caches))[:, 0]
