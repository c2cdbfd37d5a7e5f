"""Jobs of `task: describe` on data frames, and a study that has columns of all kinds."""

import io

import numpy as np
import pandas as pd
from support.jobs import watch_job
from support.processes import Study

SECOND = ["calls", "tiny", "huge", "level", "arm", "died"]  # the columns of the second owner


def patients(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    risk, arm = rng.normal(size=rows), rng.choice(["a", "b", "c"], rows)

    def with_gaps(values, share):
        return pd.Series(values).mask(rng.random(rows) < share)

    return pd.DataFrame(
        {
            "income": with_gaps(np.exp(10 + risk / 2 + rng.normal(size=rows)).round(2), 0.1),
            "region": with_gaps(rng.choice(["north", "south", "west"], rows), 0.1),
            "days": (rng.exponential(100, rows) * (1 + (arm == "a"))).round(),
            "offset": 1e12 + (risk + rng.normal(size=rows)).round(2),
            "calls": rng.poisson(np.exp(risk / 2)).astype(float),
            "tiny": with_gaps(1e-6 * (rng.normal(size=rows) - risk), 0.2),
            "huge": (1e12 * (risk + rng.normal(size=rows))).round() + 0.5,
            "level": rng.choice([1, 2, 10], rows),
            "arm": arm,
            "died": (risk + 2 * rng.normal(size=rows) > 0).astype(int),
        }
    )


def tables_of(frame, split, second=SECOND, owners=2):
    """The owners' tables, shuffled. By columns, each has rows that the other lacks."""
    if split == "rows":
        parts = [frame.iloc[at::owners] for at in range(owners)]
        return [parts[0], *(part[part.columns[::-1]] for part in parts[1:])]
    theirs = [name for name in frame if name in second]
    parts = [frame.drop(columns=theirs), frame[theirs]]
    ids = [f"p{row}" for row in range(len(frame))]
    return [
        pd.concat(
            [part.assign(id=ids), part[:3].assign(id=[f"{at}-{n}" for n in range(3)])]
        ).sample(frac=1, random_state=at)
        for at, part in enumerate(parts)
    ]


def data_of(split, owners=2, **more):
    matching = {"id": "id"} if split == "columns" else {}
    return {"owners": list(range(owners)), "split": split, **matching, **more}


def inputs_of(tables, name="train"):
    return [{name: table.to_csv(index=False).encode()} for table in tables]


def watch(folder, tables, split, statistics, setup="emulated", to=(0,), **data):
    job = {"data": data_of(split, len(tables), **data), "statistics": statistics}
    job["reveal"] = {"statistics": list(to)}
    return watch_job(folder, setup, inputs_of(tables), task="describe", **job)


def read(content):
    return pd.read_csv(io.BytesIO(content), keep_default_na=False, na_values=[""])


def describe(folder, frame, split, *statistics, setup="emulated", second=SECOND, **data):
    """The first owner's tables of results, by their files' stems."""
    run = watch(folder, tables_of(frame, split, second), split, list(statistics), setup, **data)
    return {name.removesuffix(".csv"): read(x) for name, x in run.results[0].files.items()}


def study_of(folder, tables, trust=(), **job):
    """A study's folder with these owners' tables, and these keys in place of its training."""
    study = Study(folder, *trust)
    study.edit("job.yaml", **dict.fromkeys(["model", "train", "metrics", "reveal"]) | job)
    for party, table in enumerate(tables):
        table.to_csv(folder / f"table{party}.csv", index=False)
        study.edit(f"party{party}.yaml", inputs={("train", "table")[party]: f"table{party}.csv"})
    return study
