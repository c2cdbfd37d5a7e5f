"""What the language models share: causal attention, a cache of keys and values, and the head."""

from functools import partial
from typing import Any

import numpy as np

from mpcnet.errors import ShapeError
from mpcnet.ml import generation, nn
from mpcnet.ml.functions.activations import one_hot
from mpcnet.ml.importers.hub import blocks
from mpcnet.ml.importers.hub.configs import Causal
from mpcnet.ml.importers.hub.layers import Headed, Linear, Logits, States, Trunk, learning
from mpcnet.ml.layers.module import secret
from mpcnet.online import Tensor
from mpcnet.online.ops.operands import Operand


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


class Decoder(Trunk):
    """It has no token types, and ignores `token_type_ids`."""

    config: Causal

    def decode(self, ids: Any, present: Any, caches: list[list[Any]] | None = None) -> Any:
        """The tokens' states. With `caches`, only the last one's, and `present` covers them too."""
        raise NotImplementedError

    def forward(
        self,
        input_ids: Operand,
        attention_mask: Operand | None = None,
        token_type_ids: Operand | None = None,
    ) -> States:
        ids = blocks.tokens(input_ids, self.config.positions)
        present = blocks.present(ids, attention_mask)
        return self.result(self.decode(ids, present), present)


class LanguageModel(Headed):
    """A tied head has no weight of its own, as in the files that transformers saves."""

    def __init__(self, trunk: Decoder, decoding: generation.Decoding) -> None:
        super().__init__(trunk.config.prefix, trunk)
        self._config, self._decoding = trunk.config, decoding
        head = Linear(trunk.config.stack().width, trunk.config.vocab_size, bias=False)
        self.lm_head = None if trunk.config.tie_word_embeddings else head

    def _logits(self, states: Any) -> Any:
        if self.lm_head is not None:
            return self.lm_head(states)
        table = getattr(self.base_model, self._config.table).weight
        return (table @ states.reshape(-1, states.shape[-1]).T).T.reshape(*states.shape[:-1], -1)

    def forward(
        self,
        input_ids: Operand,
        attention_mask: Operand | None = None,
        token_type_ids: Operand | None = None,
    ) -> Logits:
        return Logits(self._logits(self.base_model(input_ids, attention_mask)[0]))

    def generate(
        self,
        input_ids: Operand,
        attention_mask: Operand | None = None,
        max_new_tokens: int = 20,
        *,
        temperature: float = 0.0,
        stop: bool = False,
    ) -> Tensor:
        """The prompts as given, padded on either side, each followed by `max_new_tokens` tokens.

        They are the likeliest ones, or are sampled if `temperature` is above 0. Nothing is opened,
        except that with `stop` all parties learn after each step whether every text has ended.
        """
        config = self._config
        ids = secret(blocks.tokens(input_ids, config.positions))
        generation.check_arguments(max_new_tokens, temperature)
        if ids.shape[1] + max_new_tokens - 1 > config.positions:
            raise ShapeError(
                f"the model has {config.positions} positions, too few for {ids.shape[1]} tokens "
                f"and {max_new_tokens} new ones: pad the prompts less, or lower max_new_tokens"
            )
        decode = partial(self.base_model.decode, caches=[[] for _ in range(config.stack().depth)])
        result: Tensor = generation.generate(
            lambda *arguments: self._logits(decode(*arguments))[:, 0],
            ids,
            blocks.present(ids, attention_mask),
            max_new_tokens,
            ends=config.end_tokens,
            decoding=self._decoding,
            temperature=temperature,
            stop=stop,
        )
        return result
