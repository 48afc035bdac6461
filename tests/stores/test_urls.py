import pytest

from callboard.stores.urls import without_password


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("postgresql://me:secret@db:5432/app?sslmode=require", "postgresql://me@db:5432/app?sslmode=require"),
        ("postgresql://me:se:c@r/e?t=1@db/app", "postgresql://me@db/app"),
        ("postgresql://db:5432/app?password=secret&user=me", "postgresql://db:5432/app?user=me"),
        ("postgresql://db:5432/app?sslpassword=sec@ret", "postgresql://db:5432/app"),
        ("postgres://me@[::1]:5432/app", "postgres://me@[::1]:5432/app"),
        ("runs:a@b.db", "runs:a@b.db"),
    ],
)
def test_only_the_password_is_left_out(given, shown):
    assert without_password(given) == shown
