"""The one table that every benchmark prints."""

from dataclasses import dataclass

from rich.console import Console
from rich.table import Table


@dataclass
class Row:
    work: str
    ratios: dict[str, float]
    target: float | None = None


def show(rows: list[Row]) -> None:
    table = Table("Work, as a multiple of its baseline", "Target", "Pinfold", "Peers")
    for row in rows:
        peers = ", ".join(f"{name} {ratio:.3g}" for name, ratio in row.ratios.items() if name != "pinfold")
        ours = row.ratios.get("pinfold")
        missed = ours is not None and row.target is not None and ours > row.target
        figure = "" if ours is None else f"{ours:.3g}{' (missed)' if missed else ''}"
        table.add_row(row.work, "" if row.target is None else f"{row.target:g}", figure, peers)
    Console(width=200, markup=False, highlight=False).print(table)
