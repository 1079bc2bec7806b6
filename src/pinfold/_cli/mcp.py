"""Serve MCP over stdio, with a tool that runs Python under the policy. --KEY=VALUE adds any rule."""

import argparse
import asyncio
import signal

from pinfold._errors import SandBoxError
from pinfold._policy import DEFAULT_FILE, select_policy


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="pinfold mcp", description=__doc__, allow_abbrev=False)
    parser.add_argument("--policy", metavar="FILE", help=f"default: ./{DEFAULT_FILE}, else the built-in policy")
    parser.add_argument("--preload", metavar="MODULE", action="append", default=[], help="import it once, at the start")
    parser.add_argument("--workspace", metavar="DIRECTORY", help="where the code works and keeps its files")
    parser.add_argument("--ask", action="store_true", help="put refusals to the user, if the client has elicitation")
    options, rules = parser.parse_known_args(arguments)
    for word in rules:
        if not word.startswith("--") or "=" not in word:
            raise SandBoxError(f"unknown argument {word!r}; a policy is given as --policy FILE, a rule as --KEY=VALUE")
    if options.policy == "":
        raise SandBoxError("--policy needs a file")
    if options.workspace == "":
        raise SandBoxError("--workspace needs a directory")
    policy = select_policy(options.policy, [word[2:] for word in rules])
    try:
        from pinfold.integrations._mcp import serve
    except ImportError as error:
        raise SandBoxError(str(error)) from error
    # The SDK reads stdin in a thread that an exception cannot stop. The sandbox dies with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(serve(policy, options.preload, options.workspace, ask=options.ask))
    return 0
