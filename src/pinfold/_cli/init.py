"""Write a commented policy that documents every key."""

import argparse
from importlib import resources

from pinfold._errors import SandBoxError
from pinfold._policy import DEFAULT_FILE


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="pinfold init", description=__doc__)
    parser.add_argument(
        "file", metavar="FILE", nargs="?", default=DEFAULT_FILE, help="default: %(default)s; - prints it"
    )
    name = parser.parse_args(arguments).file
    text = resources.files("pinfold._cli").joinpath("starter.policy").read_text("utf-8")
    if name == "-":
        print(text, end="")
        return 0
    try:
        with open(name, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise SandBoxError(f"{name!r} exists and was left alone; `pinfold init -` prints the starter policy") from None
    except OSError as error:
        raise SandBoxError(f"cannot write {name!r}: {error.strerror}") from None
    print(f"Wrote {name}. Edit it, or let `pinfold learn SCRIPT` add what a trusted run needs.")
    return 0
