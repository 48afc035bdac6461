import operator
import uuid
from contextlib import asynccontextmanager
from typing import Annotated, TypedDict

from harness import INSTRUCTION, fetch, main, variant
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send


@asynccontextmanager
async def saving(path):
    if variant() == "memory":
        yield None
    else:
        async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
            yield saver


def options():
    config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 100_000}
    return {"config": config} | ({} if variant() == "memory" else {"durability": "sync"})


@asynccontextmanager
async def agent(url, path):
    from langchain.agents import AgentState, create_agent
    from langchain_openai import ChatOpenAI

    state = None
    if variant() == "delta":
        from langgraph.channels.delta import DeltaChannel
        from langgraph.graph.message import _messages_delta_reducer

        class state(AgentState):
            messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]

    async def ask(text):
        return (await graph.ainvoke({"messages": [("user", text)]}, **options()))["messages"][-1].content

    model = ChatOpenAI(model="bench", base_url=url, api_key="none")
    async with saving(path) as saver:
        graph = create_agent(
            model, [fetch], system_prompt=INSTRUCTION, checkpointer=saver, state_schema=state
        )
        yield ask


class Count(TypedDict):
    n: int


class Items(TypedDict):
    items: list[int]
    results: Annotated[list[int], operator.add]


@asynccontextmanager
async def chain(size, path):
    async def add_one(state: Count):
        return {"n": state["n"] + 1}

    async def run(n):
        return (await graph.ainvoke({"n": n}, **options()))["n"]

    builder = StateGraph(Count).add_sequence([(f"step{n}", add_one) for n in range(size)])
    async with saving(path) as saver:
        graph = builder.add_edge(START, "step0").compile(checkpointer=saver)
        yield run


@asynccontextmanager
async def fan_out(size, path):
    async def add_one(state: Count):
        return {"results": [state["n"] + 1]}

    async def run(items):
        return (await graph.ainvoke({"items": items}, **options()))["results"]

    builder = StateGraph(Items).add_node(add_one).add_edge("add_one", END)
    builder.add_conditional_edges(START, lambda state: [Send("add_one", {"n": n}) for n in state["items"]])
    async with saving(path) as saver:
        graph = builder.compile(checkpointer=saver)
        yield run


main(agent=agent, chain=chain, fan_out=fan_out)
