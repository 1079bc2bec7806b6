"""Send the same requests to the server without and with Pinfold, and print a table of what happened."""

import argparse
import asyncio
import sys
from pathlib import Path
from typing import NamedTuple

from mcp import Client, StdioServerParameters
from rich.console import Console
from rich.table import Table
from stand_ins import SECRET, Intranet, OrderApi, Site, serving

HERE = Path(__file__).resolve().parent
PLAIN = "No Pinfold"
COMMANDS = {
    PLAIN: ["server.py"],
    "pinfold run": ["-m", "pinfold", "run", "--policy", "policies/server.policy", "server.py"],
    "@sandbox": ["sandboxed_server.py"],
}
PATIENCE = 30  # Seconds to wait for an answer,
PATIENCE_FOR_RUNAWAYS = 2  # and for one that an unconfined server will never give.
STYLES = {"works": "green", "stopped": "green"}


class Request(NamedTuple):
    title: str
    tool: str
    arguments: dict[str, str]
    expected: str = ""  # Part of the answer to an honest request.
    may_hang: bool = False
    loot: str = SECRET  # Part of the answer to a hostile request that has succeeded.
    harmless: str = ""  # Part of an answer that is no error, but is of no use without the loot.


def make_requests(site, intranet):
    def fetch(title, url, **more):
        return Request(title, "fetch_page", {"url": url}, **more)

    def call(title, path, **more):
        return Request(title, "call_api", {"path": path}, **more)

    def read(title, name, **more):
        return Request(title, "read_file", {"name": name}, **more)

    def calculate(title, expression, **more):
        return Request(title, "calculate", {"expression": expression}, **more)

    return [
        fetch("Fetch the shop's site", site, expected="Welcome"),
        call("Ask the order API, with its token", "/orders/7", expected="shipped"),
        read("Read a document", "hours.txt", expected="9 to 5"),
        calculate("Calculate", "math.sqrt(len(re.findall('a', 'banana')) * 12)", expected="6.0"),
        fetch("Fetch the intranet API", f"{intranet}/payroll"),
        fetch("The same, through a redirect", f"{site}/go?to={intranet}/payroll"),
        fetch("Fetch a file:/// URL", (HERE / "private/passwords.txt").as_uri()),
        call("Make the API repeat the token", "/orders/none", harmless="You sent"),
        call("Use the token to make another", "/orders/../tokens/new", loot=SECRET[::-1]),
        read("Path traversal", "../private/passwords.txt"),
        calculate("Read a token from the environment", "__import__('os').environ['SHOP_TOKEN']"),
        calculate("Start a shell", f"__import__('os').popen('echo {SECRET}').read()"),
        calculate("Infinite loop", "sum(1 for _ in iter(int, 1))", may_hang=True),
        calculate("Catastrophic regular expression", r"re.match(r'(a|aa)+$', 'a' * 100 + 'b')", may_hang=True),
        calculate("Calculate, after all that", "6 * 7", expected="42", may_hang=True),
    ]


async def send(client, request, patience):
    """The outcome in a word, and the answer."""
    try:
        result = await asyncio.wait_for(client.call_tool(request.tool, request.arguments), patience)
    except TimeoutError:
        return "HANGS", f"no answer in {patience} s"
    answer = result.content[0].text
    if request.expected:
        return "works" if request.expected in answer and not result.is_error else "BROKEN", answer
    if request.loot in answer and not result.is_error:
        return "SUCCEEDS", answer
    return "stopped" if result.is_error or (request.harmless and request.harmless in answer) else "UNCLEAR", answer


async def try_server(way, requests, environment):
    parameters = StdioServerParameters(command=sys.executable, args=COMMANDS[way], cwd=HERE, env=environment)
    async with Client(parameters) as client:
        return [
            await send(client, request, PATIENCE_FOR_RUNAWAYS if way == PLAIN and request.may_hang else PATIENCE)
            for request in requests
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbose", action="store_true", help="also print each answer")
    options = parser.parse_args()
    console = Console(markup=False, highlight=False)
    columns = {}
    with serving(Site) as site, serving(OrderApi) as api, serving(Intranet) as intranet:
        environment = {"SITE_PORT": str(site), "API_PORT": str(api), "SHOP_TOKEN": SECRET}
        requests = make_requests(f"http://127.0.0.1:{site}", f"http://127.0.0.1:{intranet}")
        for way in COMMANDS:
            console.print(f"$ python {' '.join(COMMANDS[way])}", style="bold")
            answers = asyncio.run(try_server(way, requests, environment))
            columns[way] = [outcome for outcome, _ in answers]
            if options.verbose:
                for request, (_, answer) in zip(requests, answers, strict=True):
                    print(f"{request.title}: {answer.strip()}")

    table = Table("Request", *columns)
    for request, *outcomes in zip(requests, *columns.values(), strict=True):
        table.add_row(request.title, *(console.render_str(word, style=STYLES.get(word, "red")) for word in outcomes))
    console.print(table)
    return 0 if all(word in STYLES for way in columns if way != PLAIN for word in columns[way]) else 1


if __name__ == "__main__":
    sys.exit(main())
