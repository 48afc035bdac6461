"""What every store must do with passages."""

import sys

import pytest

from callboard.base.errors import LeaseLost
from callboard.memory.index import new_passage
from callboard.stores.shelves import Shelf

ALICE = Shelf("app", "user", "alice")
OTHERS = [Shelf("app", "user", "bob"), Shelf("app", "session", "alice"), Shelf("other", "user", "alice")]


def passage(key, text, source=""):
    return new_passage(key, text, 1.5, source)


async def ids(opened, shelf, *terms, limit=10):
    (numbers,) = await opened.holding(shelf, [terms], limit)
    found = await opened.passages(shelf, numbers)
    return [found[number].id for number in numbers]


async def test_passages_come_back_as_written_and_are_found_by_all_their_terms(opened):
    written = [passage("a", "red 退款"), passage("b", "red car"), passage("c", "car 退款 red")]
    assert await opened.add_passages(ALICE, written) == written
    (numbers,) = await opened.holding(ALICE, [[]], 10)
    assert await opened.passages(ALICE, numbers) == dict(zip(numbers, reversed(written), strict=True))
    assert await ids(opened, ALICE, "red", limit=2) == ["c", "b"]
    assert await ids(opened, ALICE, "red", "退款") == ["c", "a"]
    assert await ids(opened, ALICE, "red", "bus") == []
    assert await opened.shelf_size(ALICE) == 3


async def test_a_known_id_or_text_is_not_added_again(opened):
    first = passage("a", "red")
    again = [first, passage("a", "tan"), passage("b", "red")]
    assert await opened.add_passages(ALICE, again) == [first] * 3
    assert await opened.shelf_size(ALICE) == 1


async def test_replacing_takes_the_old_terms_and_vector_away(opened):
    await opened.add_passages(ALICE, [passage("a", "red")])
    (old,) = await opened.unembedded(ALICE, "e")
    await opened.add_vectors(ALICE, "e", {old: [1.0]})
    assert await opened.replace_passage(ALICE, "a", passage("a", "tan"))
    await opened.add_vectors(ALICE, "e", {old: [1.0]})  # late
    assert (await ids(opened, ALICE, "red"), await ids(opened, ALICE, "tan")) == ([], ["a"])
    assert await opened.nearest(ALICE, "e", [1.0], 5) == []
    assert await opened.replace_passage(ALICE, "a", None)
    assert not await opened.replace_passage(ALICE, "a", passage("a", "red"))
    assert (await ids(opened, ALICE), await opened.shelf_size(ALICE)) == ([], 0)


@pytest.mark.parametrize("other", OTHERS)
async def test_no_call_on_one_shelf_reaches_another(opened, other):
    await opened.add_passages(ALICE, [passage("a", "red")])
    numbers = await opened.unembedded(ALICE, "e")
    assert not await opened.replace_passage(other, "a", None)
    await opened.replace_source(other, "", None, [])
    await opened.add_vectors(other, "e", {numbers[0]: [1.0]})
    assert await opened.unembedded(ALICE, "e") == numbers
    await opened.add_vectors(ALICE, "e", {numbers[0]: [1.0]})
    assert await opened.holding(other, [[], ["red"]], 5) == [[], []]
    assert await opened.passages(other, numbers) == {}
    assert await opened.nearest(other, "e", [1.0], 5) == []
    assert await ids(opened, ALICE, "red") == ["a"]


@pytest.mark.parametrize("with_numpy", [True, False])
async def test_the_nearest_vectors_are_those_of_one_embedder(opened, monkeypatch, with_numpy):
    if not with_numpy:
        monkeypatch.setitem(sys.modules, "numpy", None)
    await opened.add_passages(ALICE, [passage(key, key) for key in "abc"])
    a, b, c = sorted(await opened.unembedded(ALICE, "e"))
    await opened.add_vectors(ALICE, "e", {a: [0.6, 0.8], b: [1.0, 0.0], c: [-1.0, 0.0]})
    await opened.add_vectors(ALICE, "f", {c: [1.0, 0.0]})
    assert await opened.nearest(ALICE, "e", [1.0, 0.0], 5) == [b, a]
    assert await opened.nearest(ALICE, "e", [0.0, 1.0], 1) == [a]
    assert sorted(await opened.unembedded(ALICE, "f")) == [a, b]


async def test_a_new_version_of_a_source_keeps_its_unchanged_passages(opened):
    await opened.replace_source(ALICE, "f", "1", [passage("a", "red", "f"), passage("b", "tan", "f")])
    before = await opened.holding(ALICE, [["red"]], 5)
    await opened.replace_source(ALICE, "f", "2", [passage("a", "red", "f"), *[passage("c", "car", "f")] * 2])
    assert await opened.holding(ALICE, [["red"]], 5) == before
    assert (await ids(opened, ALICE), await opened.sources(ALICE)) == (["c", "a"], {"f": "2"})
    await opened.replace_source(ALICE, "f", None, [])
    assert (await ids(opened, ALICE), await opened.sources(ALICE)) == ([], {})


async def test_a_stale_lease_writes_no_passage(opened):
    stale = await opened.acquire("app", "s", "me", 30, bool)
    await opened.add_passages(ALICE, [passage("a", "red")], stale)
    await opened.acquire("app", "s", "you", 30, bool)
    with pytest.raises(LeaseLost):
        await opened.add_passages(ALICE, [passage("b", "tan")], stale)
    with pytest.raises(LeaseLost):
        await opened.replace_passage(ALICE, "a", None, stale)
    assert await ids(opened, ALICE) == ["a"]
