import json

from tests.helpers import python


def test_kills_full_disks_and_model_errors_lose_nothing_and_repeat_nothing():
    process = python("-m", "tests.faults.campaign", 100)
    out, err = process.communicate()
    assert process.returncode == 0, err
    tally = json.loads(out)
    assert tally["kills"] >= 100 and tally["full disks"] and tally["model errors"]


def test_a_hostile_world_repeats_no_effect_and_hides_none():
    process = python("-m", "tests.faults.hostile", 150)
    out, err = process.communicate()
    assert out, err
    tally = json.loads(out)
    assert tally["broken"] == []
    assert tally["by kind"]["kills"] and len(tally["by kind"]) >= 12 and tally["effects"]


def test_a_hostile_model_makes_no_effect_without_its_sign_in_its_rules_and_its_own_yes():
    out, err = python("-m", "tests.faults.hostile", 200, "--consent").communicate()
    assert out, err
    tally = json.loads(out)
    assert tally["broken"] == []
    assert tally["by kind"]["kills"] and tally["by kind"]["a yes sent twice"] and tally["effects"]
