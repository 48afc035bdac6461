import time

from callboard.stores import open_store
from tests.stores.test_files import desk, family


async def test_forks_are_pruned_and_deleted_with_their_original(runner_for, store):
    await family(runner := runner_for(desk()))
    opened = open_store(store)
    assert type(opened).__name__ == "PostgresStore"
    assert (await opened.prune(time.time() + 1, dry_run=True)).sessions == 3
    await opened.close()
    assert (await runner.delete_session("s")).sessions == 3
