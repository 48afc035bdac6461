"""Optional parts are imported only when used, and a missing one says how to install it."""

import importlib.util

from callboard.core.errors import CallboardError


def require(extra: str, *modules: str) -> None:
    for module in modules:
        try:
            found = importlib.util.find_spec(module)
        except ModuleNotFoundError:
            found = None
        if found is None:
            raise CallboardError(
                f"This needs {module}, which is in Callboard's {extra!r} extra. "
                f'In your clone of Callboard, run: pip install ".[{extra}]"'
            )
