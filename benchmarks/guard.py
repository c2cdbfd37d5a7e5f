"""What the overflow guard costs: each workload of `mpcnet bench` with and without it.

    python benchmarks/guard.py [--protocol P] [--preprocessing S] [--repeat K] [WORKLOAD]...

The trials alternate within one run, so that the machine's drift falls on both alike.
"""

import argparse
import statistics
from functools import partial

import mpcnet
from mpcnet.bench import cases
from mpcnet.bench.trials import Script, inputs_of
from mpcnet.config.protocols import PROTOCOLS

WORKLOADS = ["multiply", "relu", "matmul", "logistic", "mlp", "lenet", "bert-layer"]


def alternate(script, party):
    """The trials with `guard: false`, and those with the guard, after a warm-up of each."""
    from mpcnet.online.guard import RequiredChecks

    monitors, trials = [RequiredChecks(party.engine), party.engine.monitor], ([], [])
    for _ in range(1 + script.repeat):
        for monitor, own in zip(monitors, trials, strict=True):
            party.engine.monitor = monitor
            own.append(script.trial(party))
    return [own[1:] for own in trials]


def figures(trials):
    """The median CPU seconds, the megabytes and the rounds."""
    readings = [[*trial.parties, *filter(None, [trial.dealer])] for trial in trials]
    seconds = statistics.median(sum(x["cpu_seconds"] for x in each) for each in readings)
    return seconds, sum(x["bytes_sent"] for x in readings[0]) / 1e6, readings[0][0]["rounds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--protocol", default="replicated")
    parser.add_argument("--preprocessing")
    parser.add_argument("--repeat", type=int, default=7)
    options = parser.parse_args()
    print("| workload | CPU s without | with | more | MB without | with | more | further rounds |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
    for workload in options.workloads:
        case = cases.make(workload)
        program = partial(alternate, Script.of(workload, case, options.repeat))
        inputs = inputs_of(case, PROTOCOLS[options.protocol].usual_parties)
        run = mpcnet.run_local(program, inputs, options.protocol, options.preprocessing)
        if any(trial.error > case.answer.tolerance for each in run.results[0] for trial in each):
            raise SystemExit(f"{workload} gave a wrong result")
        (*without, rounds), (*guarded, more) = map(figures, run.results[0])
        cells = [
            f"{a:.3g} | {b:.3g} | {b / a - 1:.0%}" for a, b in zip(without, guarded, strict=True)
        ]
        print(f"| `{workload}` | {' | '.join(cells)} | {more - rounds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
