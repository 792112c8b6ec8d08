"""A plan can be read, edited, saved and loaded."""

import re
import tomllib
from pathlib import Path

import pytest

from regent import Plan, R, S

FIXTURE = Path(__file__).with_name("fixtures") / "plan-1.toml"
STAGED = FIXTURE.with_name("plan-1-stages.toml")


def test_the_first_format_loads_and_is_what_a_plan_prints():
    plan = Plan.load(FIXTURE)
    assert dict(plan) == {
        "*.c_attn.weight": {"tp": S(1, groups=3)},
        "0.bias": {"tp": S(-1)},
        "007:output": {"tp": R},
    }
    assert (plan.fully_shard, plan.batch) == (("dp",), {"dp": S(0)})
    assert plan.predicted == (0.25, 3_449_480, 0.0)
    assert tomllib.loads(str(plan)) == tomllib.loads(FIXTURE.read_text())


def test_a_plan_with_stages_loads_and_is_what_it_prints():
    plan = Plan.load(STAGED)
    assert plan.pipeline == {
        "axis": "pp",
        "splits": ["h.2", "lm_head"],
        "microbatches": 12,
        "data_parallel": ["dp"],
    }
    assert tomllib.loads(str(plan)) == tomllib.loads(STAGED.read_text())
    edited = plan.copy()
    edited.pipeline["splits"][0] = "h.1"
    assert (edited != plan, edited.predicted, plan.predicted.peak) == (True, None, 1000)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= 12", "= 0", "pipeline.microbatches must be a whole number"),
        ('["h.2", "lm_head"]', '"h.2"', "pipeline.splits must be a list of names"),
        ("splits", "split", "a table that has splits"),
        ("axis", "axes", "The nearest is 'axis'"),
    ],
)
def test_a_bad_stage_setting_is_named(tmp_path, old, new, message):
    (tmp_path / "plan").write_text(STAGED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        Plan.load(tmp_path / "plan")


@pytest.mark.parametrize("name", ["1e3", "true", 'a"b\\c', "层.权重", "x\ny", "\x7f", "😀", "a.b"])
def test_names_stay_text(tmp_path, name):
    plan = Plan({name: {name: S(0)}}, name, {name: R}, {"splits": [name], "axis": name})
    plan.save(tmp_path / "plan")
    assert Plan.load(tmp_path / "plan") == plan


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "plan").write_text(FIXTURE.read_text(), "utf-8-sig", newline="\r\n")
    assert Plan.load(tmp_path / "plan") == Plan.load(FIXTURE)


def test_an_edit_keeps_the_rest_and_drops_the_prediction():
    plan = Plan.load(FIXTURE)
    edited = plan | {"1.weight": {"tp": S(0)}}
    assert (edited.fully_shard, edited.predicted) == (("dp",), None)
    assert plan.copy().predicted
    plan["0.bias"]["tp"] = R
    assert plan.predicted is None
    assert "predicted" not in str(plan)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "format must be 1"),
        ("fully_shard", "fully_sharded", "The nearest is 'fully_shard'"),
        ('["dp"]', '"dp"', "fully_shard must be a list"),
        ("S(-1)", "Shard(1)", "'0.bias' places 'tp' as 'Shard(1)'"),
        ("groups=3", "groups=0", "'*.c_attn.weight' places"),
        ('"0.bias"', "0.bias", "'0' must read like"),
        ("3_449_480", "-1", "predicted.peak"),
        ("[placements]", "[placements", "line 6"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, old, new, message):
    (tmp_path / "plan").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=re.escape(message)):
        Plan.load(tmp_path / "plan")


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="'w' places 'tp'"):
        Plan({"w": {"tp": 0}}).save(tmp_path / "plan")
    assert not (tmp_path / "plan").exists()
