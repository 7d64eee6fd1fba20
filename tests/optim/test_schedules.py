import json

import pytest

from runner import InputError, optim
from tests.support.folders import REFERENCE

CASES = json.loads((REFERENCE / "optimizers" / "schedules.json").read_text())
CLASSES = {"exp": optim.Exp, "cosine": optim.Cosine, "wsd": optim.WSD, "one_cycle": optim.OneCycle}
ALL = [*CLASSES.values(), optim.Constant, optim.Linear, optim.InverseSqrt]


@pytest.mark.reference
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    case = CASES[name]
    options = dict(case["options"])
    kind, total = options.pop("type"), options.pop("num_steps")
    if kind == "one_cycle":
        first = 1 / options.pop("div_factor")
        options |= {"start_lr": options.pop("max_lr"), "warmup_ratio": options.pop("pct_start")}
        options |= {"warmup_start_factor": first, "stop_lr_ratio": first / options.pop("final_div_factor")}
    schedule = CLASSES[kind](**options)
    assert [schedule.learning_rate(step, total) for step in case["steps"]] == pytest.approx(
        case["lr"], rel=1e-10, abs=0
    )
    if "beta1" in case:
        assert [schedule.beta1(step, total) for step in case["steps"]] == pytest.approx(
            case["beta1"], rel=1e-10
        )


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.Linear, [0, 0.5, 0.7, 0.3, 0.1]),
        (optim.Cosine, [0, 0.5, 0.775, 0.205280, 0.1]),
        (optim.InverseSqrt, [0, 0.5, 0.5, 0.353553, 0.316228]),
    ],
)
def test_megatrons_curves(schedule, rates):
    curve = schedule(start_lr=1, stop_lr=0.1, warmup_steps=100)
    assert [curve.learning_rate(clock, 1000) for clock in (0, 50, 400, 800, 1000)] == pytest.approx(
        rates, abs=1e-6
    )


@pytest.mark.parametrize("schedule", ALL)
def test_defaults_fit_a_run_of_any_length(schedule):
    for total in (0, 1, 2, 3, 4, 7, 50, 1009, 1010):
        assert schedule.__name__ in schedule().describe(total)
        rates = [schedule().learning_rate(step, total) for step in range(total)]
        assert all(0 <= rate <= 1e-3 * (1 + 1e-12) for rate in rates)
        assert total == 0 or max(rates) > 5e-4


def test_a_warm_up_longer_than_the_run_is_refused():
    with pytest.raises(InputError, match=r"schedule\.warmup_steps=10: must be below the run's length, 10"):
        optim.Cosine(warmup_steps=10).describe(10)
