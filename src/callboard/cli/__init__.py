"""The `callboard` command."""

import importlib
import logging
import sys

import click

from callboard.base.errors import CallboardError
from callboard.cli.terminal import complain, prepare_streams

# By module. Only the one that is called is imported, so that each command starts quickly.
_COMMANDS = {
    "running": ("run", "resume", "instruct"),
    "inbox": ("inbox", "answer", "reassign", "settle", "say", "hand-back"),
    "stored": ("runs", "show", "artifacts", "cancel", "prune", "delete", "copy"),
    "cases": ("send", "cases", "migrate"),
    "batch": ("batch",),
    "evaluating": ("eval", "compare", "record"),
    "serving": ("web", "worker", "mcp"),
    "project": ("check", "graph", "new"),
}
_MODULES = {name: module for module, names in _COMMANDS.items() for name in names}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"callboard.cli.{_MODULES[cmd_name]}")
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(module, f"{name}_", None) or getattr(module, name)
        return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="callboard")
def cli() -> None:
    """Run agent teams and procedures that survive a crash and wait for people.

    APP is a file or folder with a root_agent, module:name, an SOP file, or a bundled example such as
    `support`.

    Exit codes: 0 done or waiting, 1 stopped, failed or cancelled, 2 wrong call or bad input.
    """


def main() -> None:
    prepare_streams()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        cli(prog_name="callboard")
    except CallboardError as error:
        complain(f"Error: {error}")
        sys.exit(2)
