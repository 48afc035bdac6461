"""Drivers decide which process advances a run, and when."""

from typing import Any

from callboard.core.execution import Services
from callboard.core.extras import require
from callboard.core.node import Node
from callboard.drivers.base import Driver
from callboard.drivers.embedded import EmbeddedDriver


def open_driver(services: Services, root: Node, temporal: Any = None) -> Driver:
    """`temporal` is an address or a client. Nothing is contacted until it is first needed."""
    if temporal is None:
        return EmbeddedDriver(services, root)
    require("cluster", "temporalio")
    from callboard.drivers.temporal.driver import TemporalDriver

    return TemporalDriver(services, root, temporal)
