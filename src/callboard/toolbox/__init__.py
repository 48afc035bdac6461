"""Ready-made tools for `Agent(tools=[...])`, and serving an app to other agents over MCP."""

from callboard.toolbox.files import file_tools, folder_search
from callboard.toolbox.mcp.serving import serve_mcp
from callboard.toolbox.mcp.tools import mcp_tools
from callboard.toolbox.pages import artifact_reader
from callboard.toolbox.remote import remote_agent
from callboard.toolbox.sandbox import python_sandbox
from callboard.toolbox.search import paper_search, web_search
from callboard.toolbox.sql import sql_tools
from callboard.toolbox.urls import url_reader

__all__ = [
    "artifact_reader",
    "file_tools",
    "folder_search",
    "mcp_tools",
    "paper_search",
    "python_sandbox",
    "remote_agent",
    "serve_mcp",
    "sql_tools",
    "url_reader",
    "web_search",
]
