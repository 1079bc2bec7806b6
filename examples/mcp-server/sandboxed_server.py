"""server.py with a policy for each tool. The rest of the server keeps its rights."""

import functools
import math
import os
import re
import urllib.request

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

import pinfold

server = MCPServer("shop-assistant", log_level="WARNING")


def tool(function):
    """Offer a function as a tool, and let the model read its errors."""

    @functools.wraps(function)
    def reporting_errors(**arguments):
        try:
            return function(**arguments)
        except Exception as error:
            raise ToolError(f"{type(error).__name__}: {error}") from error

    return server.tool()(reporting_errors)


@tool
@pinfold.sandbox(policy="policies/fetch.policy", timeout=15)
def fetch_page(url: str) -> str:
    """Fetch a page of the shop's web site."""
    with urllib.request.urlopen(url, timeout=10) as response:
        return response.read().decode()


@tool
@pinfold.sandbox(policy="policies/api.policy", timeout=15)
def call_api(path: str) -> str:
    """Ask the shop's order API, for example for /orders/7."""
    url, headers = f"http://127.0.0.1:{os.environ['API_PORT']}{path}", {"Authorization": os.environ["SHOP_TOKEN"]}
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=10) as response:
        return response.read().decode()


@tool
@pinfold.sandbox(policy="policies/read.policy", timeout=15)
def read_file(name: str) -> str:
    """Read one of the shop's documents."""
    with open(os.path.join("docs", name)) as file:
        return file.read()


@tool
@pinfold.sandbox(policy="policies/calculate.policy", timeout=15)
def calculate(expression: str) -> str:
    """Evaluate a Python expression. It may use math and re."""
    return str(eval(expression, {"math": math, "re": re}))


if __name__ == "__main__":
    server.run()
