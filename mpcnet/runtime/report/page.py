"""Puts the page together, with the results first."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from mpcnet.config.job_file import Job
from mpcnet.net import Member
from mpcnet.runtime.report import account, answers, coefficients, descriptions, quality
from mpcnet.runtime.report.blocks import Section, Text
from mpcnet.runtime.report.view import View

Part = Callable[[View], Iterable[Section]]

_RESULTS: dict[str, Part] = {
    "the coefficients": coefficients.estimates,
    "the metrics": quality.metrics,
    "the importances": quality.importances,
    "the model": coefficients.weights,
    "the predictions": answers.predictions,
    "the audit's answer": answers.audit,
    "the program's results": answers.returned,
}
_ACCOUNT: dict[str, Part] = {
    "who learnt what": account.learnt,
    "what was run": account.what_ran,
    "the cost": account.cost,
    "the files": account.files,
}


def render(
    job: Job,
    members: Sequence[Member],
    report: Mapping[str, Any],
    files: Mapping[str, bytes],
    notice: Callable[[str], None],
) -> bytes:
    """A part that fails is left out, and both the page and a `notice` say so."""
    view = View(job, members, report, files)

    def sections(parts: Mapping[str, Part]) -> list[Section]:
        made: list[Section] = []
        for what, part in parts.items():
            try:
                made += list(part(view))
            except Exception as error:  # its own text could hold anything
                notice(f"report.html lacks {what}, as mpcnet failed with {type(error).__name__}")
                text = f"A fault in mpcnet kept this page from showing {what}. See the files."
                made.append(Section("Not shown", [Text(text, "warning")]))
        return made

    tables: dict[str, Part] = {
        x["file"]: partial(descriptions.section, file=x["file"], kind=x["kind"], title=x["title"])
        for x in report.get("tables", ())
    }
    results = sections(_RESULTS | tables) or [account.no_result(view)]
    page = _template().render(
        title=account.title(view),
        party=view.name,
        introduction=account.introduction(view),
        sections=[*results, *sections(_ACCOUNT)],
    )
    return page.encode(errors="replace")


@cache
def _template() -> jinja2.Template:
    folder = resources.files(__package__)
    style = (folder / "page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # compiling takes longer than the one use
    )
    known = {"style": Markup(style), "style_digest": digest, "kind": lambda x: type(x).__name__}
    return environment.from_string((folder / "page.html").read_text("utf-8"), known)
