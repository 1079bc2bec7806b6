"""The shape of the source and of the manual, as docs/architecture.md describes it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/pinfold"
SOURCES = sorted(PACKAGE.rglob("*.py"))
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])
MAX_LINES = 450

# Each part imports only from those before it. "__init__" is the public interface.
ORDER = """
    _errors _error_kinds _policy _events _session _facts _learn _os _eval _python _workers _evaluation __init__
    integrations _cli __main__
""".split()

# The imports that go the other way. None may run when its module loads.
LATE_IMPORTS = {
    ("_errors.py", "_error_kinds"): "one home for all exceptions, most of which a run never needs",
    ("_python/calls/dynamic_code.py", "_workers"): "under eval-isolation=process the program is the host of a worker",
    ("_eval/entry.py", "_workers"): "eval-isolation=process runs the evaluation in a worker",
}


def part_of(name):
    first = name.split(".")[1] if "." in name else "__init__"
    return first if first in ORDER else "__init__"


def imports(node, is_late=False):
    """Each (part, is_late) that a tree imports. Late is in a function, or only for type checkers."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0), "a relative import"
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        names = [prefix + alias.name for alias in node.names]
        yield from ((part_of(name), is_late) for name in names if name.split(".")[0] == "pinfold")
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        is_deferred = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or (is_for_types and child in node.body)
        yield from imports(child, is_late or is_deferred)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_part_has_a_place_in_the_order_and_in_the_manual():
    assert {source.relative_to(PACKAGE).parts[0].removesuffix(".py") for source in SOURCES} == set(ORDER)
    table = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    assert re.findall(r"`(\w+)[.py/]*`", " ".join(re.findall(r"(?m)^\|(.*?)\|", table))) == ORDER


def test_imports_point_one_way():
    backwards = set()
    for source in SOURCES:
        name = source.relative_to(PACKAGE)
        place = ORDER.index(name.parts[0].removesuffix(".py"))
        found = imports(ast.parse(source.read_text()))
        backwards |= {(name.as_posix(), part, is_late) for part, is_late in found if ORDER.index(part) > place}
    assert backwards == {(*late, True) for late in LATE_IMPORTS}


def test_no_source_file_is_long():
    lengths = {source.relative_to(PACKAGE).as_posix(): source.read_text().count("\n") for source in SOURCES}
    assert {name: length for name, length in lengths.items() if length > MAX_LINES} == {}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_each_cited_test_exists():
    files = list(ROOT.glob("tests/**/*.py"))
    defined = {name for file in files for name in re.findall(r"def (test_\w+)", file.read_text())}
    cited = {name for page in PAGES for name in re.findall(r"(?:`|::)(test_\w+)[`\[]", page.read_text())}
    assert cited
    assert cited - defined - {file.stem for file in files} == set()


def test_the_reading_order_names_real_files():
    order = (ROOT / "docs/architecture.md").read_text().partition("## Auditing")[2]
    named = re.findall(r"`(_\w+/[\w/.]*|_\w+\.py)`", order)
    assert named
    assert [name for name in named if not (PACKAGE / name).exists()] == []
