"""Statistics of the rows that three owners hold, pooled without showing them to each other.

    python joint_statistics.py [FIRST.csv SECOND.csv THIRD.csv] [--protocol additive]

The tables have the same columns in the same order. All parties learn the results, and each table's
shape. A minimum, maximum or median is some row's own value: leave out what should stay unknown.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import mpcnet
from mpcnet.data.arrays import read_input


def statistics(party):
    pooled = np.concatenate([party.input("table", owner=owner) for owner in range(3)])
    mean, std = pooled.mean(axis=0), pooled.std(axis=0)
    standardized = (pooled - mean) / np.where(std > 0, std, 1)
    results = {
        "mean": mean,
        "std": std,
        "min": pooled.min(axis=0),
        "median": np.median(pooled, axis=0),
        "max": pooled.max(axis=0),
        "correlation": np.cov(standardized, rowvar=False, bias=True),
    }
    return {"count": len(pooled)} | {name: x.reveal(name=name) for name, x in results.items()}


def sample_tables():
    """Age, yearly pay and weekly hours at three employers."""
    generator = np.random.default_rng(0)
    age = generator.uniform(20, 65, size=120)
    pay = 20_000 + 900 * age + generator.normal(scale=8_000, size=120)
    hours = generator.normal(38, 4, size=120)
    return np.split(np.c_[age, pay, hours], [30, 70])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", type=Path, help="one CSV file for each owner")
    parser.add_argument("--protocol", default="replicated", help="or additive, or emulated")
    options = parser.parse_args()
    if len(options.tables) not in (0, 3):
        parser.error("give three tables, or none for sample data")
    tables = [read_input(path) for path in options.tables] or sample_tables()
    dealer = "dealer" if options.protocol == "additive" else None
    inputs = [{"table": table} for table in tables]
    run = mpcnet.run_local(statistics, inputs, options.protocol, dealer)
    for name, values in run.results[0].items():
        for row in np.atleast_2d(values):
            print(f"{name}:", *(f"{value:.7g}" for value in row))


if __name__ == "__main__":
    try:
        main()
    except mpcnet.Error as error:
        sys.exit(str(error))
