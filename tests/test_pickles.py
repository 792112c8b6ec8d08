"""What a released version pickled goes on loading, wherever its classes have moved."""

from pathlib import Path

import torch

import regent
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


def test_a_random_state_a_split_module_and_reports_load():
    saved = torch.load(TESTS / "fixtures" / "results-9e4ca9f.pt", weights_only=False)
    first, second = saved["stages"]
    torch.testing.assert_close(saved["stages"](torch.ones(2)), second(first(torch.ones(2))))
    assert str(saved["timeline"]) == str(Schedule.named("1f1b", ranks=2, microbatches=2).simulate())
    assert saved["timing"]["a"].count == 1 and str(saved["verify"]).startswith("OK")
    assert [row.kind for row in saved["report"].communication] == ["all_reduce"]
    assert "all_reduce" in str(saved["report"])

    with regent.local_proc_mesh(pp=2) as mesh, mesh.activate(), torch.random.fork_rng():
        before, draws = regent.random.get_state(), []
        for state in saved["random state"], regent.random.new_state(mesh.rank("pp") + 5):
            regent.random.set_state(state)
            draws.append(regent.inspect(torch.rand(2), pp=1).tolist())
        regent.random.set_state(before)
    assert draws[0] == draws[1]
