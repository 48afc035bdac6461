"""Ready-made tools. Each factory gives something that `Agent(tools=[...])` takes."""

from callboard.toolbox.files import file_tools, folder_search
from callboard.toolbox.pages import artifact_reader
from callboard.toolbox.sandbox import python_sandbox

__all__ = ["artifact_reader", "file_tools", "folder_search", "python_sandbox"]
