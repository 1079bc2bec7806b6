"""The requests that only an `Interpreter` sends."""

from typing import NamedTuple


class Run(NamedTuple):
    """Run source as a notebook runs a cell. The pickle holds the inputs."""

    source: str
    tools: list[str]
