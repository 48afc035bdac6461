"""The `callboard` command."""

import logging
import sys

import click

from callboard.cli import batch, checking, cleaning, inspecting, new, running
from callboard.cli.terminal import complain, prepare_streams
from callboard.core.errors import CallboardError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="callboard")
def cli() -> None:
    """Run agent teams that survive a crash and wait for people.

    APP is a file or folder with a root_agent, module:name, or a bundled example such as `support`.

    Exit codes: 0 done or waiting, 1 stopped, failed or cancelled, 2 wrong call or bad input.
    """


for command in (
    running.run,
    running.resume,
    running.answer,
    batch.batch,
    running.instruct,
    inspecting.runs,
    inspecting.show,
    inspecting.inbox,
    inspecting.cancel,
    cleaning.prune,
    cleaning.delete,
    checking.check,
    checking.graph,
    new.new,
):
    cli.add_command(command)


def main() -> None:
    prepare_streams()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        cli(prog_name="callboard")
    except CallboardError as error:
        complain(f"Error: {error}")
        sys.exit(2)
