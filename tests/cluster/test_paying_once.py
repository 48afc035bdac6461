"""Effects happen once on PostgreSQL and Temporal too."""

from tests.effects.test_key_races import assert_each_key_is_used_once
from tests.faults.hostile.cluster import one_wave
from tests.faults.hostile.report import Report


def test_processes_racing_on_the_same_keys_make_one_effect_for_each(postgres_url):
    assert_each_key_is_used_once(150, postgres_url)  # that module runs any size as a program


async def test_a_hostile_world_repeats_no_effect_and_hides_none(postgres_url, temporal):
    report, customers = Report(), range(1, 7)
    await one_wave(
        report, postgres_url, temporal.address, customers, workers=1, kills=1, kill_within=60, rounds=3
    )
    assert report.broken == []
    assert report.faults["kills"] == 1 and len(report.faults) >= 6 and report.seen["effects"] >= 6
