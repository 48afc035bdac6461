"""Going through more runs than should be read at once."""

from collections.abc import AsyncIterator

from callboard.journal.records import Run
from callboard.journal.store import Listings

_PAGE = 500


async def each_run(
    store: Listings,
    app: str,
    *,
    status: str | None = None,
    session: str | None = None,
    user: str | None = None,
) -> AsyncIterator[Run]:
    """Newest first."""
    before = None
    while page := await store.runs(
        app=app, status=status, session=session, user=user, before=before, limit=_PAGE
    ):
        before = page[-1].id
        for run in page:
            yield run
