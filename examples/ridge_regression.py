"""Ridge regression on columns that three owners hold about the same rows.

    python ridge_regression.py [FIRST.csv SECOND.csv THIRD.csv] [--protocol additive]

Each table's first column numbers the rows, which must be in the same order in all three. The first
table's second column is the label. The model is scikit-learn's `Ridge(alpha=ALPHA)`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import mpcnet
from mpcnet.data.arrays import read_input
from mpcnet.linalg import cho_solve

ALPHA = 1.0


def ridge(party):
    tables = [party.input("table", owner=owner) for owner in range(3)]
    rows = len(tables[0])
    if any(len(table) != rows for table in tables):
        raise mpcnet.InputError("the three tables must have the same number of rows")
    ids = np.stack([table[:, 0] for table in tables])
    if not (ids[1:] == ids[0]).all().reveal(name="whether the rows match"):
        raise mpcnet.InputError("the tables' first columns differ: sort all three by them")

    data = np.concatenate([table[:, 1:] for table in tables], axis=1)  # the label, then features
    # Sums of products about the means. Unlike `@`, `cov` is right up to about 10¹².
    sums = np.cov(data, rowvar=False, ddof=rows - 1)
    factor = np.linalg.cholesky(sums[1:, 1:] + ALPHA * np.eye(len(sums) - 1))
    weights = cho_solve((factor, True), sums[1:, 0])
    means = data.mean(axis=0)
    intercept = means[0] - means[1:] @ weights
    return {
        "weights": weights.reveal(to=0, name="weights"),
        "intercept": intercept.reveal(to=0, name="intercept"),
    }


def sample_tables(rows=200):
    """Five features, and a label with weights 3, -2, 0.5, 0 and 1 and an intercept of 10."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, 5))
    y = x @ [3, -2, 0.5, 0, 1] + 10 + generator.normal(scale=0.1, size=rows)
    ids = np.arange(rows)
    return [np.c_[ids, y, x[:, :1]], np.c_[ids, x[:, 1:3]], np.c_[ids, x[:, 3:]]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", type=Path, help="one CSV file for each owner")
    parser.add_argument("--protocol", default="replicated", help="or additive, or emulated")
    options = parser.parse_args()
    if len(options.tables) not in (0, 3):
        parser.error("give three tables, or none for sample data")
    tables = [read_input(path) for path in options.tables] or sample_tables()
    dealer = "dealer" if options.protocol == "additive" else None
    run = mpcnet.run_local(ridge, [{"table": table} for table in tables], options.protocol, dealer)
    for name, values in run.results[0].items():
        print(f"{name}:", *(f"{value:.6f}" for value in values.ravel()))


if __name__ == "__main__":
    try:
        main()
    except mpcnet.Error as error:
        sys.exit(str(error))
