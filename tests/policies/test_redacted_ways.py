"""The less obvious ways by which people's text reaches the store."""

import subprocess
import sys
from pathlib import Path

from callboard import Context, node
from callboard.guardrails import redact

PHONE = "13812345678"


async def test_names_floats_answers_and_reasons_are_redacted(runner_for, store):
    @node
    async def desk(ctx: Context, given: dict):
        await ctx.ask("For staff")
        await ctx.ask("Again")

    runner = runner_for(desk, guardrails=[redact()])
    given = {"float": float(PHONE), "like a file": {"media_type": "a", "data": PHONE, "name": PHONE}}
    run = await runner.run(given, files=[(f"id {PHONE}.txt", b"x"), ("ann@example.com.pdf", b"x")])
    assert [file.name for file in await runner.artifacts(run.run_id)] == ["id [phone].txt", "[email].pdf"]
    await runner.answer(run.requests[0].id, PHONE)
    await runner.fork(run.run_id, run.requests[0].path, answer=PHONE)
    command = ["cancel", run.run_id, "--reason", f"call {PHONE}", "--store", store]
    subprocess.run([sys.executable, "-m", "callboard", *command], capture_output=True, check=False)
    assert (await runner.get(run.run_id)).reason.endswith("call [phone]")
    assert not any(PHONE.encode() in file.read_bytes() for file in Path(store).parent.glob("*.db*"))
