"""The smallest `data.max_tokens` that an owner's texts fit. It stays with that owner."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mpcnet.config.data_section import Data
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile, load_party
from mpcnet.data.own_data import OwnExamples
from mpcnet.errors import Error
from mpcnet.ml.importers.blueprint import Blueprint
from mpcnet.ml.importers.hub import inputs
from mpcnet.ml.importers.hub.files import PREPARATION, Files
from mpcnet.ml.importers.hub.text import MAX_TOKENS, Tokenizer, read_tokenizer
from mpcnet.ml.importers.hub.text_backend import Text
from mpcnet.models import saved_model

WASTE = 1 / 4  # the part of the padded length from which a run remarks on it


def texts_of(own: OwnExamples) -> list[Text]:
    """An owner's texts, or its pairs of them."""
    return [cells if len(cells) > 1 else cells[0] for cells in own.features.tolist()]


def has_texts(own: OwnExamples | None) -> bool:
    return own is not None and own.layout.form == "text" and own.layout.width > 0


class Fit(NamedTuple):
    """The tokens of an owner's longest text, the padded length, and the most that a model takes."""

    smallest: int
    length: int
    most: int

    @classmethod
    def of(
        cls, job: Job, tokenizer: Tokenizer, own: OwnExamples, model: Blueprint | None = None
    ) -> "Fit":
        assert job.data is not None
        smallest = max(map(len, tokenizer.tokenize(texts_of(own), own.place)))
        most = tokenizer.longest if tokenizer.longest and job.predicts else MAX_TOKENS
        if model is not None and (positions := getattr(model, "positions", None)):
            writes = model.use().gives == "tokens" and job.predicts
            most = min(most, positions - writes * job.predict.max_new_tokens)
        return cls(smallest, min(job.data.max_tokens, most), most)

    @property
    def wasteful(self) -> bool:
        return self.smallest <= (1 - WASTE) * self.length

    def describe(self, data: Data) -> str:
        """Describe the fit in words, with what the job does to texts that do not fit."""
        if self.smallest > self.most:
            fact = f"the longest text has {self.smallest} tokens, and the model takes {self.most}"
        else:
            fact = f"the smallest data.max_tokens that fits is {self.smallest}"
        if self.smallest > self.length:
            advice = "shorten them" if self.smallest > self.most else "raise it"
            fate = "are cut" if data.truncate else f"stop the run, so {advice} or set data.truncate"
            return f"{fact}; texts of over {self.length} tokens {fate}"
        if not self.wasteful:
            return f"{fact}, and the job pads to {self.length}"
        return (
            f"{fact}, and the job pads to {self.length}, so {1 - self.smallest / self.length:.0%} "
            "or more of the tokens that it pays for are padding; lower it in every party's job, "
            "and round it up to hide the longest text's length"
        )


def tokenizer_at_hand(job: Job, file: PartyFile, source: str | Path | None) -> Tokenizer | None:
    """The tokenizer in `source`, or else that of the job's model if this machine knows of it.

    Of a model that is named, only the small files are downloaded.
    """
    if source is None and job.pretrained:
        model = saved_model.read(file.inputs["model"], job, file.id).header.model
        return getattr(model, "tokenizer", None)
    if (source := source or _owners_model(job, file)) is None:
        return None
    if os.path.exists(source):
        folders = inputs.folders_of(source)
    else:
        (files := Files(source)).fetch(*PREPARATION)
        folders = [files.folder]
    if (tokenizer := inputs.first_found(read_tokenizer, folders)) is None:
        raise inputs.no_tokenizer(source)
    return tokenizer


def _owners_model(job: Job, file: PartyFile) -> str | Path | None:
    """The owner's model, if the owner's party file is this one or lies beside it."""
    assert job.model.owner is not None
    with suppress(Error, KeyError):
        if file.id != (owner := job.model.owner):
            file = load_party(file.path.with_name(f"party{owner}.yaml"), owner)
        source = file.source("model")
        return source if isinstance(source, str) or source.exists() else None
    return None
