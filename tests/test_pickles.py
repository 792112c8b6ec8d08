"""What a released version pickled goes on loading, wherever its classes have moved."""

from pathlib import Path

import torch

from regent import I, P, Plan, R, S, V
from regent.pipelining import Schedule

TESTS = Path(__file__).parent


def test_a_placed_module_a_plan_and_a_schedule_load():
    saved = torch.load(TESTS / "fixtures" / "objects-9e4ca9f.pt", weights_only=False)
    plan = Plan.load(TESTS / "autoplan" / "fixtures" / "plan-1.toml")
    assert saved["types"] == [R, I, V, P, S(1, 2)]
    assert saved["plan"] == plan
    assert saved["schedule"].to_csv() == Schedule.named("1f1b", ranks=2, microbatches=2).to_csv()
    layer = saved["model"][0]
    torch.testing.assert_close(saved["model"](torch.ones(2)), layer.weight.sum(1) + layer.bias)
