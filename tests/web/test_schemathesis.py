"""Generated requests, fitting and not, get no server error and only the replies that are described."""

import asyncio

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.web.served import desk, tickets

CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


@pytest.mark.parametrize(
    ("root", "input"), [(desk(), "refund"), (tickets(), {"title": "t"})], ids=["desk", "sop"]
)
async def test_no_request_is_a_server_error(api_for, root, input):
    api = await api_for(root, requests_per_minute=10**6)

    async def real_values():
        run = await api.say(input)
        steps = (await api.get(f"runs/{run['id']}/steps"))["steps"]
        return {
            **dict.fromkeys(["run_id", "run", "cursor"], run["id"]),
            "session": run["session"],
            "request_id": run["requests"][0]["id"] if run["requests"] else "none",
            "path": steps[-1]["path"],
            "event": "resolved",
            "follow": "false",
        }

    def probe(operation, real, statuses):
        modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @settings(max_examples=10, phases=[Phase.generate])
        @given(st.one_of(modes), st.booleans())
        def check(case, is_real):
            # Random ids would only ever reach the 404, so half of the requests name things that exist.
            for part in (case.path_parameters, case.query, case.body):
                if is_real and isinstance(part, dict):
                    part.update({name: real[name] for name in part.keys() & real.keys()})
            statuses.add(case.call_and_validate(checks=CHECKS, timeout=60).status_code)

        check()

    schema = await asyncio.to_thread(schemathesis.openapi.from_url, f"{api.url}/openapi.json")
    statuses = set()
    for operation in schema.get_all_operations():
        await asyncio.to_thread(probe, operation.ok(), await real_values(), statuses)
    assert {200, 202, 400, 404, 422} <= statuses


@pytest.mark.parametrize(
    "body",
    [
        rb'{"input": "\ud800 \u0000"}',
        rb'{"input": {"\ud800": NaN}}',
        rb'{"input": "x", "session": "\ud800"}',
        rb'{"input": "x", "files": [{"name": "../\u0000", "content": ""}]}',
        b'{"input": ' + b"[" * 400 + b"]" * 400 + b"}",
        b'{"input": ' + b"[" * 100_000,
        b'{"input": 1' + b"0" * 5000 + b"}",
        b"\xff\xfe",
    ],
    ids=lambda body: repr(body[:30]),
)
async def test_odd_bodies_are_refused_or_can_be_read_back(api_for, body):
    api = await api_for(desk())
    reply = await api.send("POST", "runs", {"content-type": "application/json"}, content=body)
    assert reply.status_code in (202, 400, 422)
    for run in (await api.get("runs"))["items"]:
        assert (await api.to_rest(run["id"]))[-1]["run"]["status"] == "done"
        for step in (await api.get(f"runs/{run['id']}/steps"))["steps"]:
            await api.get(f"runs/{run['id']}/step", path=step["path"])
