"""What a checkpoint belongs to. It stays in the party's own files: no peer hears any of it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from blake3 import blake3
from pydantic import BaseModel

from mpcnet import net
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.data import arrays
from mpcnet.models.registry import kind_of
from mpcnet.net import control, identity

_CHUNK = 1 << 20
# Keys that may differ when a run resumes.
_FREE: Any = {
    "workers": True,
    "range": True,
    "data": {"match", "min_rows", "min_group"},
    "train": {"checkpoint_every", "max_iter"},
    "reveal": {"labels", "activations"},
}
# Release 0.1.0 left these out of a binding where the job had them at its defaults, or not at all.
_UNSAID = {"train.optimizer": ("adam", "newton"), "train.epochs": (10, "automatic")}
# Keys of an input that settle what release 0.1.0 guessed. Its checkpoints fit whatever they say.
_MARKS = {"decimal", "na_values"}


class Binding(BaseModel):
    """`job` has the settings that are not at their defaults, so that a release may add keys."""

    party: int
    protocol: str
    roster: list[str]
    job: dict[str, Any]
    inputs: dict[str, str]  # a digest of each, and of how it is read
    marks: dict[str, Any] | None = None  # of each input
    revision: str | None = None  # of a model that is fetched by its name

    @classmethod
    def of(cls, job: Job, own: PartyFile, endpoint: net.Endpoint, protocol: str) -> Self:
        """It reads all inputs, and needs no peer."""
        settings = job.model_dump(mode="json", exclude_defaults=True, exclude=_FREE)
        if job.trains:
            epochs = "automatic" if job.automatic else job.train.epochs
            settings.setdefault("train", {}).update(optimizer=job.optimizer, epochs=epochs)
        return cls(
            party=own.id,
            protocol=protocol,
            roster=[identity.fingerprint(member.certificate) for member in endpoint.members],
            job=dict(_flat(settings, "")),
            inputs={name: _digest(job, own, name) for name in own.inputs},
            marks={x: own.reading(x).model_dump(mode="json", include=_MARKS) for x in own.inputs},
        )

    def misfit(self, saved: "Binding") -> str | None:
        """Why a checkpoint with the `saved` binding cannot be used, if so."""
        if saved.party != self.party:
            return f"they are those of party {saved.party}"
        if saved.protocol != self.protocol:
            return f"they were made under {control.printable(saved.protocol)}"
        unsaid = {k: self.job[k] for k, meant in _UNSAID.items() if self.job.get(k) in meant}
        then, now = unsaid | saved.job, self.job
        if then.get("guard") is not False:  # the guard may be turned off, but not on
            then, now = then | {"guard": None}, now | {"guard": None}
        if keys := _differing(then, now):
            return f"they are of another job, which differs in {keys}"
        if saved.roster != self.roster:
            return "they were made with other parties or certificates"
        marks = _differing(saved.marks, self.marks) if saved.marks and self.marks else ""
        if names := _differing(saved.inputs, self.inputs) or marks:
            return f"this party's input has changed since: {names}"
        if saved.revision != self.revision:
            return "the model has another revision on Hugging Face"
        return None


def revision(job: Job, own: PartyFile) -> str | None:
    """The revision of a model that this party fetches by name. This may use the network."""
    return kind_of(job).revision(job, own) if own.id == job.model.owner else None


def stamps(own: PartyFile) -> set[tuple[Path, int]]:
    """When each input that is a file was last changed."""
    return {(x, x.stat().st_mtime_ns) for x in own.inputs.values() if os.path.isfile(x)}


def _flat(settings: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _differing(old: dict[str, Any], new: dict[str, Any]) -> str:
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return control.printable(", ".join(keys))


def _digest(job: Job, own: PartyFile, name: str) -> str:
    """The digest of an input's content and options. It does not depend on the input's path."""
    kind = kind_of(job) if name == "model" and own.id == job.model.owner else None
    source = kind.source(own) if kind else own.inputs[name]
    stated = own.reading(name).model_dump_json(
        exclude={"path", "numeric", *_MARKS}, exclude_defaults=True
    )
    if isinstance(source, str):
        return blake3(source.encode()).hexdigest()
    digest = blake3(stated.encode())
    with arrays.reading(source):
        for path in kind.files(job, source) if kind else _data_files(source):
            label = b"" if path == source else os.fsencode(os.path.relpath(path, source))
            content = blake3()
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    content.update(chunk)
            digest.update(label + b"\0" + content.digest())
    return digest.hexdigest()


def _data_files(source: Path) -> list[Path]:
    from mpcnet.ml.importers.hub.pictures import list_images

    return list_images(source) if source.is_dir() else [source]
