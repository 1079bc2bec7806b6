"""Pinfold for other tools. Each module needs the extra of its name.

The public names are those in each module's `__all__`. The MCP server is the command `pinfold mcp`.
"""
