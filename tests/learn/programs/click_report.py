"""A command-line tool that loads a template, prints a table and saves its result atomically."""

import click
import jinja2
import rich.console
import rich.table


@click.command()
@click.option("--port", envvar="SERVER_PORT", type=int)
def report(port):
    text = jinja2.Environment(loader=jinja2.FileSystemLoader("data")).get_template("notes.txt").render()
    with click.open_file("out/report.txt", "w", atomic=True) as target:
        target.write(text)
    table = rich.table.Table("lines", "has a port")
    table.add_row(str(len(text.splitlines())), str(port > 0))
    rich.console.Console().print(table)


report()
