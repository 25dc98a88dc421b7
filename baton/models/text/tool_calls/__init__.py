"""Tool calls as models write them: finding a model's form, rendering conversations in it, and reading replies."""

from baton.models.text.tool_calls.formats import ToolFormat, tool_format
from baton.models.text.tool_calls.reading import Parsed, parse_calls

__all__ = ["Parsed", "ToolFormat", "parse_calls", "tool_format"]
