"""`mpcnet commit`."""

from pathlib import Path

from mpcnet.cli.display import Display, say
from mpcnet.cli.flags import Config, Id, JobFile


def commit(party: Id, config: Config = None, job: JobFile = Path("job.yaml")) -> None:
    """Commit to this party's inputs without showing them. It needs no peer."""
    from mpcnet.tasks.committing import commit_party

    with Display() as display:
        made = commit_party(party, config or Path(f"party{party}.yaml"), job, display)
    for each in made:
        verb = "Committed to" if each.new else "Unchanged since its commitment:"
        say(f"{verb} input {each.name!r}, {each.values:,} values. Public: {each.path}")
    say(f"Back up {made[0].path.parent}, and keep its .opening files private.")
    say("To hold this party to these commitments, add to the job of every party:")
    say(f"commitments:\n  {party}:")
    for each in made:
        say(f"    {each.key}: {each.digest}")
