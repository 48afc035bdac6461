"""A small version of benchmarks/cluster.py."""

import pytest

from benchmarks.cluster import Chaos, Cluster


@pytest.mark.timeout(400)
async def test_no_run_is_lost_and_no_effect_repeats_while_workers_and_servers_fail(
    postgres_url, postgres, temporal, tmp_path
):
    async with Cluster(
        postgres_url, postgres, temporal, tmp_path, concurrency=8, model_seconds=0.3
    ) as cluster:
        chaos = Chaos(cluster)
        broken = await chaos.run(36, 10, ("pause", "kill", "postgres", "temporal"), patience=200)
    assert broken == {"lost": {}, "effects missing": [], "effects repeated": [], "stale writes": []}
    assert [(fault, held > 0) for fault, held, _ in chaos.takeovers] == [("pause", True), ("kill", True)]
