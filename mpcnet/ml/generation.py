"""Text generation on secrets: greedy decoding or sampling, one token at a time."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from mpcnet.errors import ProgramError, ShapeError, UnsupportedError
from mpcnet.ml.functions.activations import one_hot
from mpcnet.ml.layers.module import Module, secret
from mpcnet.online import Tensor
from mpcnet.online.dispatch import operation
from mpcnet.online.graph import no_grad
from mpcnet.online.ops.activations import weights_of
from mpcnet.online.ops.operands import Operand
from mpcnet.online.randomness import symmetric

ENDED = "whether every text has ended"

# From the tokens that it has not seen yet, and the mask of all so far, to the next token's logits
Step = Callable[[Any, Any], Any]

_DRAW = 30  # bits of the uniform value that picks a token

# transformers' options that are not implemented, each with the value at which it does nothing.
# The first ones change only sampling.
_SAMPLING: dict[str, Any] = {
    **dict.fromkeys(("top_k", "top_h", "min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("top_p", "typical_p"), 1),
}
_OPTIONS: dict[str, Any] = {
    **_SAMPLING,
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "dola_layers", "max_time")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}


class Decoding(BaseModel):
    """How a model asks for its tokens to be chosen. It is public, and may come from a peer."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    unsupported: Annotated[tuple[str, ...], Field(max_length=len(_OPTIONS))] = ()

    @field_validator("unsupported")
    @classmethod
    def _check_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not set(names) <= _OPTIONS.keys():
            raise ValueError("these are not options of generation")
        return names

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From the keys of a `generation_config.json`."""
        names = [key for key, idle in _OPTIONS.items() if settings.get(key) not in (None, [], idle)]
        penalty = settings.get("repetition_penalty")
        return cls(repetition_penalty=1 if penalty is None else penalty, unsupported=tuple(names))

    def check(self, temperature: float) -> None:
        """Refuse the options that would change the text at this temperature."""
        if names := [name for name in self.unsupported if temperature or name not in _SAMPLING]:
            greedy = ", or use a temperature of 0" if set(names) <= _SAMPLING.keys() else ""
            raise UnsupportedError(
                f"the model asks for text to be generated with {', '.join(names)}, which mpcnet "
                f"cannot do: remove that from its generation_config.json{greedy}"
            )


def left_padded(ids: Any, present: Any) -> tuple[Any, Any]:
    """The ids and the mask with all padding moved to the front, where its id is 0.

    Every text then ends in the last column, and the distances between its tokens are public.
    """
    length, counts = ids.shape[1], np.cumsum(present, 1)
    wanted = (counts[:, -1:] + np.arange(1 - length, 1))[..., None]  # which token, counted from 1
    return ((counts[:, None] == wanted) @ (ids * present)[..., None])[..., 0], wanted[..., 0] > 0


@operation("sample")
def sample(logits: Tensor) -> Tensor:
    """A class for each row, drawn from its softmax with randomness that no party knows.

    The weights are kept to 2⁻³⁰ of the largest, so that the long tail of a vocabulary counts.
    """
    weights = weights_of(logits, (logits.ndim - 1,))[2]
    sums = weights.linear(lambda part: part.cumsum(-1), growth=logits.shape[-1])
    total = sums[..., -1:]
    uniform = symmetric(logits.engine, total.shape, _DRAW).plus(1).shifted(-1)
    point = total.wide_product(uniform, total.scale, bound=total.bound + 4)
    passed: Any = Tensor(sums[..., :-1]) < Tensor(point)
    result: Tensor = passed.sum(-1)
    return result


def _penalized(logits: Any, used: Any, penalty: float) -> Any:
    """The repetition penalty of Keskar et al. (2019)."""
    positive = np.maximum(logits, 0)
    return np.where(used, positive / penalty + (logits - positive) * penalty, logits)


class Generator(Module):
    """A language model that continues texts."""

    positions: int  # the most tokens that it takes
    end_tokens: tuple[int, ...]
    decoding: Decoding

    def begin(self, input_ids: Operand, attention_mask: Operand | None) -> tuple[Any, Any, Step]:
        """Return the checked ids, the mask of real tokens, and a step with an empty cache."""
        raise NotImplementedError

    def _check(self, length: int, count: int, temperature: float) -> None:
        if not isinstance(count, int | np.integer) or count < 1:
            raise ProgramError("max_new_tokens must be a whole number, at least 1")
        if temperature != 0 and not (isinstance(temperature, Real) and 1e-6 <= temperature <= 1e6):
            raise ProgramError("temperature must be 0, or a number from 1e-6 to 1e6")
        if length + count - 1 > self.positions:
            raise ShapeError(
                f"the model has {self.positions} positions, too few for {length} tokens and "
                f"{count} new ones: pad the prompts less, or lower max_new_tokens"
            )
        self.decoding.check(temperature)

    @no_grad()  # type: ignore[untyped-decorator]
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

        They are the likeliest ones, or are sampled if `temperature` is above 0. A text that has
        ended repeats its end-of-text token. Nothing is opened, except that with `stop` every party
        learns after each step but the last whether all texts have ended. A dry run opens zeros, so
        it takes every step.
        """
        prompts, present, step = self.begin(input_ids, attention_mask)
        self._check(prompts.shape[1], max_new_tokens, temperature)
        ids, present = left_padded(prompts := secret(prompts), present)
        tokens: list[Any] = []
        ended: Any = None
        uses: Any = 0  # of each token of the vocabulary
        while len(tokens) < max_new_tokens:
            logits = step(ids, present)
            if (penalty := self.decoding.repetition_penalty) != 1:
                uses = uses + present[:, None, -ids.shape[1] :] @ one_hot(ids, logits.shape[1])
                logits = _penalized(logits, uses[:, 0] > 0, penalty)
            chosen = (sample(logits / temperature) if temperature else logits.argmax(-1))[:, None]
            ids = chosen if ended is None else np.where(ended, ids, chosen)
            tokens.append(ids)
            present = np.concatenate([present, np.ones((len(ids), 1), bool)], 1)
            if self.end_tokens and len(tokens) < max_new_tokens:
                ended = (ids == np.array(self.end_tokens)).any(1, keepdims=True)
                if stop and ended.all().reveal(name=ENDED):
                    tokens += [ids] * (max_new_tokens - len(tokens))
        joined: Any = np.concatenate([prompts, *tokens], 1)
        return joined  # type: ignore[no-any-return]
