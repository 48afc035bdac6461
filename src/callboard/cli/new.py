"""Starting a project."""

import re
import shutil
from pathlib import Path

import click

from callboard.cli.apps import EXAMPLES, example_names
from callboard.cli.terminal import command_line, say
from callboard.core.errors import CallboardError

_STARTER = '''\
"""A first agent. Give it tools by writing functions, and colleagues through sub_agents=[...]."""

from callboard import Agent

STOCK = {"kettle": 12, "toaster": 0}


def count_stock(product: str) -> str:
    """Look up how many of a product the shop has.

    Args:
        product: Its name in English, such as "kettle".
    """
    count = STOCK.get(product.lower().removesuffix("s"))
    if count is None:
        return f"We do not sell {product}. We sell: {', '.join(STOCK)}."
    return f"We have {count} in stock."


root_agent = Agent(
    name=NAME,
    instruction="You are a shop assistant. Look the stock up, then answer in one sentence.",
    tools=[count_stock],
)
'''


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--from", "example", metavar="EXAMPLE", help="Copy a bundled example, such as `support`.")
def new(folder: Path, example: str | None) -> None:
    """Start a project in a new folder."""
    if example is not None and example not in example_names():
        raise CallboardError(f"There is no example {example!r}. Choose from: {', '.join(example_names())}.")
    try:
        if folder.exists() and (
            not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir())
        ):
            raise CallboardError(f"{folder} already exists and is not an empty folder. Choose another name.")
        if example is not None:
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(EXAMPLES / example, folder, ignore=ignored, dirs_exist_ok=True)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            name = re.sub("[#~]", "_", folder.resolve().name)  # a node's name cannot have them
            (folder / "agent.py").write_text(_STARTER.replace("NAME", repr(name)), encoding="utf-8")
    except OSError as error:
        raise CallboardError(f"Cannot create {folder}: {error.strerror or error}.") from error
    say(f"Created {folder / 'agent.py'}. To chat with it on the local model:")
    say(f"  {command_line('run', str(folder), '--model', 'local:')}")
