"""Tools and environments: what answers the model between its turns. See docs/tools.md."""

from open_r1.tools.context import ToolContext
from open_r1.tools.zooming import zoom

__all__ = ["ToolContext", "zoom"]
