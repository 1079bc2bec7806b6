"""The shape of the source and of the manual, as docs/architecture.md describes it."""

import ast
import collections
import functools
import graphlib
import re
from pathlib import Path

import pytest

from pinfold._policy.capabilities import CAPABILITIES

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/pinfold"
SOURCES = {source.relative_to(PACKAGE).as_posix(): source for source in sorted(PACKAGE.rglob("*.py"))}
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
MAX_LINES, MAX_FILES = 450, 16

# Each part imports only from those before it. "__init__" is the public interface.
ORDER = """
    _denial _error_kinds _errors _policy _events _session _facts _learn _os _gateway _eval _python _workers
    _evaluation __init__ integrations _cli __main__
""".split()

# The imports that go the other way. None may run when its module loads.
LATE_IMPORTS = {
    ("_policy/policy.py", "_facts"): "Policy.parse and Policy.load are public, and need files and the environment",
    ("_python/dynamic_code.py", "_workers"): "eval-isolation=process runs the evaluation in a worker",
    ("_python/isolation.py", "_workers"): "an isolate= rule turns an import into a stand-in for a worker's module",
}


@functools.cache
def tree_of(name):
    return ast.parse(SOURCES[name].read_text())


def file_of(module):
    """The source file that a dotted name lies in."""
    path = module.split(".")[1:]
    for depth in range(len(path), -1, -1):
        for name in ("/".join(path[:depth]) + ".py", "/".join([*path[:depth], "__init__.py"])):
            if name in SOURCES:
                return name


def part_of(name):
    return name.partition("/")[0].removesuffix(".py")


def imports(node, when="at load"):
    """Each (file, when) that a tree imports: "at load", "late" in a function, or "for types" only."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0), "a relative import"
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        names = [prefix + alias.name for alias in node.names]
        yield from ((file_of(name), when) for name in names if name.split(".")[0] == "pinfold")
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for child in ast.iter_child_nodes(node):
        yield from imports(
            child, "for types" if is_for_types and child in node.body else "late" if is_function else when
        )


def run_time_imports(name):
    return {file for file, when in imports(tree_of(name)) if when != "for types" and file != name}


def reachable(*starts):
    found = list(starts)
    for name in found:
        packages = {f"{parent}/__init__.py".removeprefix("./") for parent in Path(name).parents} & SOURCES.keys()
        found += sorted((run_time_imports(name) | packages) - set(found))
    return set(found)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_part_has_a_place_in_the_order_and_in_the_manual():
    assert set(map(part_of, SOURCES)) == set(ORDER)
    table = ARCHITECTURE.partition("## Packages")[2].partition("\n## ")[0]
    assert re.findall(r"`(\w+)[.py/]*`", " ".join(re.findall(r"(?m)^\|(.*?)\|", table))) == ORDER


def test_imports_point_one_way():
    backwards = {
        (name, part_of(file), when)
        for name in SOURCES
        for file, when in imports(tree_of(name))
        if ORDER.index(part_of(file)) > ORDER.index(part_of(name)) and when != "for types"
    }
    assert backwards == {(*late, "late") for late in LATE_IMPORTS}


def test_no_file_is_in_an_import_circle():
    assert (
        len(list(graphlib.TopologicalSorter({name: run_time_imports(name) for name in SOURCES}).static_order())) > 100
    )


@pytest.mark.parametrize(
    ("side", "other"),
    [
        ("_workers/host/", "_workers/guest/"),
        ("_workers/guest/", "_workers/host/"),
        ("_os/supervisor/", "_os/launcher/"),
        ("_os/child/", "_os/supervisor/"),
        ("_os/linux/", "_policy/"),
    ],
)
def test_one_side_does_not_import_the_other(side, other):
    names = [name for name in SOURCES if name.startswith(side)]
    assert names
    assert [(name, file) for name in names for file in run_time_imports(name) if file.startswith(other)] == []


def test_decisions_the_plan_and_the_filter_do_no_io_and_read_no_environment():
    pure = [name for name in SOURCES if name.startswith("_policy/")]
    pure += ["_os/plan.py", "_os/filter.py", "_os/mount_layout.py"]
    on_text = re.compile(
        r"os\.(O_\w+|name|PathLike|fspath|fsencode|sep|path(\.(join|normpath|dirname|basename|isabs|sep))?)"
    )
    used = {
        (name, ast.unparse(node))
        for name in pure
        for node in ast.walk(tree_of(name))
        if isinstance(node, ast.Attribute | ast.Name) and "(" not in ast.unparse(node)
    }
    assert {(name, text) for name, text in used if text.startswith("os.") and not on_text.fullmatch(text)} == set()
    assert {(name, text) for name, text in used if text in ("open", "print", "input", "syscall")} == set()


def test_nothing_tests_the_name_of_a_provider():
    names = CAPABILITIES.keys() - {"none", "subprocess", "auto"}  # These three are ordinary words too.
    tests = [
        (name, ast.unparse(node))
        for name in SOURCES
        for node in ast.walk(tree_of(name))
        if isinstance(node, ast.Compare)
        for constant in ast.walk(node)
        if isinstance(constant, ast.Constant)
        and (constant.value in names or (constant.value in CAPABILITIES and "provider" in ast.unparse(node)))
    ]
    assert tests == []


def test_no_source_file_is_long_and_no_folder_is_crowded():
    lengths = {name: source.read_text().count("\n") for name, source in SOURCES.items()}
    assert {name: length for name, length in lengths.items() if length > MAX_LINES} == {}
    counts = collections.Counter(str(Path(name).parent) for name in SOURCES if not name.endswith("__init__.py"))
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}


def reading_order(heading):
    """The files that the second column of a section's table names."""
    section = ARCHITECTURE.partition(heading)[2].partition("\n#")[0]
    named = re.findall(r"`(_\w+/[\w/.]*|_\w+\.py)`", " ".join(re.findall(r"(?m)^\|.*?\|(.*?)\|", section)))
    assert named
    assert [name for name in named if not (PACKAGE / name).exists()] == []
    return {name for name in SOURCES if name.startswith(tuple(named))}


def has_code(name):
    return len(tree_of(name).body) > 1 or not ast.get_docstring(tree_of(name))


def test_the_reading_order_covers_every_file_that_a_run_trusts():
    """These run outside the sandbox. Nothing else can, since no trusted file imports by a computed name."""
    trusted = set(filter(has_code, reachable("_cli/run.py", "_cli/exec.py", "_gateway/main.py")))
    assert {name for name in trusted if part_of(name) in ("_python", "_eval", "_workers", "integrations")} == set()
    assert trusted - reading_order("### What a run trusts") == set()
    computed = {name for name in trusted if re.search(r"\b(__import__|import_module)\(", SOURCES[name].read_text())}
    assert computed <= {"__init__.py", "_cli/__init__.py"}  # Each picks from a fixed table.


def test_the_reading_order_covers_every_file_that_an_application_trusts():
    host = [name for name in SOURCES if name.startswith("_workers/host/")]
    trusted = set(filter(has_code, reachable(*host, "_os/launcher/template_process.py")))
    assert trusted - reading_order("### What a run trusts") - reading_order("### What an application trusts") == set()


def test_the_table_of_hostile_input_names_real_files():
    assert reading_order("### Where hostile input arrives")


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
