"""The procedure is in flow.yaml, and what it does to the outside world is in actions.py."""

from pathlib import Path

from callboard import SOP

from . import actions

root_agent = SOP.from_file(Path(__file__).with_name("flow.yaml"), actions=actions)
