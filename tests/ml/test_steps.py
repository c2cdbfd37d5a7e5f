"""Long training is planned by counting its steps, and still exactly."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from support.plans import assert_planned_exactly, planned, real
from support.runs import evaluate

from mpcnet.ml import moments, nn, optim, training
from mpcnet.online import Tensor
from mpcnet.online.fixed import Fixed
from mpcnet.online.loops import Loop
from mpcnet.plan import Needs


def table(rows, width=3):
    x = np.random.default_rng(0).normal(size=(rows, width))
    return [{"x": x}, {"y": (x[:, 0] > 0).astype(float)}]


def train(party, model, optimizer, schedule=None, calls=None, **options):
    x, y = party.input("x", owner=0), party.input("y", owner=1)
    model = model()
    optimizer = optimizer([p for p in model.parameters() if p.requires_grad])

    def loss(outputs, targets):
        if calls is not None:
            calls[party.id, party.engine.dry_run] += 1
        return nn.MSELoss()(outputs, targets)

    scheduler = schedule and schedule(optimizer)
    training.fit(model, x, y, loss=loss, optimizer=optimizer, scheduler=scheduler, **options)
    training.predict(model, x, batch_size=2).reveal(name="outputs")


def linear():
    return nn.Linear(3, 1)


def frozen_trunk():
    return nn.Sequential(nn.Linear(3, 1400).requires_grad_(False), nn.Linear(1400, 1))


def normalized():
    return nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), linear())


SGD = partial(optim.SGD, lr=1e-4)
COSINE = partial(optim.lr_scheduler.CosineAnnealingLR, T_max=60)
BY_STEP = {"schedule": COSINE, "schedule_by": "step"}
CASES = {
    "sgd": {"max_steps": 27},
    "momentum": {"optimizer": partial(SGD, momentum=0.5, weight_decay=0.1), **BY_STEP},
    "adam": {"optimizer": partial(optim.Adam, betas=(0.5, 0.9))},
    "adamw": {"optimizer": partial(optim.AdamW, betas=(0.5, 0.5)), **BY_STEP},
    "kept openings": {"model": frozen_trunk},
    "buffers": {"model": normalized, "epochs": 2},
    "watched": {"reveal_loss": [0], "validation_split": 0.2},
}


@pytest.mark.parametrize(
    ("setup", "case", "options"),
    [
        *(("additive2", case, {}) for case in ("momentum", "adam", "kept openings", "watched")),
        ("replicated", "sgd", {}),
        *(
            pytest.param("additive2", case, options, marks=pytest.mark.slow)
            for case, options in [
                ("adamw", {}),
                ("buffers", {}),
                ("watched", {"guard": True}),
                ("momentum", {"rounding": "nearest", "precision": 12}),
            ]
        ),
    ],
    ids=str,
)
def test_counted_steps_are_the_real_ones(setup, case, options):
    calls = Counter()
    settings = {"model": linear, "optimizer": SGD, "epochs": 3, "batch_size": 3, **CASES[case]}
    assert_planned_exactly(setup, partial(train, calls=calls, **settings), table(29), **options)
    assert calls[0, True] < calls[0, False]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"guard": True}], ids=str)
def test_every_phase_of_amsgrad_is_counted_exactly(options):
    adam = partial(optim.Adam, betas=(0.9, 0.95), amsgrad=True, weight_decay=0.1, clip_norm=1)
    program = partial(train, model=linear, optimizer=adam, schedule=COSINE, epochs=3, batch_size=2)
    plan = planned("additive2", program, table(41), **options)
    assert plan.kinds == real("additive2", program, table(41), **options).kinds


def test_thousands_of_steps_run_only_dozens():
    calls = Counter()
    settings = {"optimizer": optim.Adam, "schedule": COSINE, "epochs": 4, "batch_size": 2}
    planned("replicated", partial(train, model=linear, calls=calls, **settings), table(1001))
    assert calls[0, True] < 40


def test_a_model_that_changes_as_it_goes_is_not_counted():
    def changing():
        return nn.Sequential(nn.Dropout(lambda step: 0.5 * (step > 6)), linear())

    assert_planned_exactly(
        "additive2", partial(train, model=changing, optimizer=SGD, batch_size=1), table(9)
    )


def test_an_opening_that_outlives_its_turn_is_not_counted():
    def program(party):
        x, loop = party.input("x", owner=0), party.engine.loop()

        def step():
            (y := x + x) * y
            return y

        last = [loop.turn(lambda: 0, step) for _ in range(5)][-1]
        last * x

    assert_planned_exactly("additive2", program, table(2048, 2))


def test_the_digest_tells_sequences_apart_however_they_were_found():
    def digest(turns, counted=True, kept=True):
        def program(party):
            x = party.input("x", owner=0)
            loop = party.engine.loop() if counted else Loop(party.engine)
            for _ in range(turns):
                loop.turn(lambda: 0, lambda: ((y := x + x) * (x if kept else -x) * y).shape)

        return Needs(planned("additive2", program, table(2048, 2)).trace).digest()

    assert digest(9) == digest(9, counted=False)
    assert len({digest(9), digest(8), digest(9, kept=False)}) == 3


@pytest.mark.parametrize("top", [1 << 40, 1 << 52], ids=["one limb", "two limbs"])
@pytest.mark.parametrize("factor", [0.25, 0.12345, -0.2, 0])
def test_a_steady_factor_is_kept_to_its_bits(top, factor):
    values = np.array([top, -top, 12345, 0])

    def times(x):
        return Tensor(moments.steadily(Fixed(x.engine, x.fixed.share, 0, top), factor, -2, 17))

    result = evaluate("emulated", times, values)
    assert (np.abs(result - values * factor) <= np.abs(values) / 2**20 + 1).all()
