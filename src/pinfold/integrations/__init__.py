"""Pinfold for other tools. Each module needs the extra of its name.

The public names are `langchain.PythonTool`, `ray.RayExecutor` and `smolagents.PinfoldExecutor`.
The MCP server is the command `pinfold mcp`.
"""
