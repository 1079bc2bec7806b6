"""`py.install`, from wheels that the tests make, and real libraries under `preset=agent`."""

import importlib.util
import io
import os
import shutil
import sys
import tarfile
import textwrap
import zipfile

import pytest

import pinfold
from pinfold import Interpreter, Policy
from support.host import cannot_run

pytestmark = pytest.mark.kernel


def make_wheel(index, name, version, files, requires=()):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = files | {
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(index / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"]))


@pytest.fixture(params=[pytest.param("pip", marks=pytest.mark.slow), "uv"])
def index(request, tmp_path, monkeypatch):
    """A directory of packages, which the host's settings name as the only source."""
    (index := tmp_path / "index").mkdir()
    (settings := tmp_path / "settings/uv").mkdir(parents=True)
    (settings / "uv.toml").write_text(f"no-index = true\nno-cache = true\nfind-links = ['{index}']")
    (tmp_path / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links = {index}")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    # With UV_CONFIG_FILE, uv would look for no other settings, and so could not find those in a workspace.
    monkeypatch.setenv("XDG_CONFIG_HOME", str(settings.parent))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    if request.param == "uv":
        monkeypatch.setitem(sys.modules, "pip", None)
    if not (importlib.util.find_spec("pip") or shutil.which("uv")):
        cannot_run(f"{request.param} is not installed")
    return index


def test_wheels_are_installed_for_one_workspace(index, tmp_path, monkeypatch):
    make_wheel(
        index,
        "shopkit",
        "1.0",
        {"shopkit/__init__.py": "import json, shopdep\nV = 1", "shopkit/old.py": ""},
        ["shopdep", "idna"],
    )
    make_wheel(index, "shopkit", "2.0", {"shopkit/__init__.py": "V = 2"})
    make_wheel(index, "shopdep", "3.0", {"shopdep.py": ""})
    policy = Policy.parse("python-api=ALLOW:process-exec")
    with Interpreter(policy, workspace=tmp_path / "a") as py, Interpreter(policy, workspace=tmp_path / "b") as other:
        monkeypatch.chdir(py.workspace)
        (tmp_path / "elsewhere").mkdir()
        os.symlink(tmp_path / "elsewhere", ".packages")
        with pytest.raises(PermissionError, match="links"):
            py.install("shopdep")
        os.remove(".packages")
        for name in ("pip.py", "sitecustomize.py", "pip.conf", "setup.cfg", "uv.toml", "pyproject.toml", "shopkit"):
            py.files.write(name, "neither Python nor a configuration [")
        point = py.snapshot()
        assert isinstance(py.run("import shopkit").error, ImportError)
        assert py.install("shopkit <2") == ["shopdep==3.0", "shopkit==1.0"]  # The application has idna.
        assert py.run("import shopkit\nshopkit.V") == pinfold.RunResult(value=1)
        assert py.exec([sys.executable, "-c", "import shopkit; print(shopkit.V)"]).stdout == b"1\n"
        assert isinstance(other.run("import shopkit").error, ImportError) and not importlib.util.find_spec("shopkit")
        assert py.install("shopkit==2.0") == ["shopkit==2.0"]
        py.reset()
        with py.fork() as branch:
            assert branch.run("import shopkit\nshopkit.V").value == 2
        assert [path for path in py.files.list(".packages") if "old" in path or "1.0" in path] == []
        py.restore(point)
        assert not os.path.exists(".packages") and os.listdir(tmp_path / "elsewhere") == []


def test_nothing_of_a_package_runs_outside(index, agent, tmp_path):
    mark = f"open({str(tmp_path / 'ran')!r}, 'w')"
    project = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    with tarfile.open(index / "source-1.0.tar.gz", "w:gz") as archive:
        for name, text in {"pyproject.toml": project, "backend.py": mark}.items():
            member = tarfile.TarInfo(f"source-1.0/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    make_wheel(index, "byname", "1.0", {}, ["source"])
    make_wheel(index, "byurl", "1.0", {}, [f"source @ {(index / 'source-1.0.tar.gz').as_uri()}"])
    make_wheel(index, "hook", "1.0", {"hook.pth": f"import sys; sys.hooked = True; {mark}\n"})
    for name in ("source", "byname", "byurl"):
        with pytest.raises(pinfold.SandBoxError, match="nothing was added"):
            agent.install(name)
    assert os.listdir(agent.workspace) == []
    agent.install("hook")
    assert agent.run("import sys\nsys.hooked").value is True
    assert not (tmp_path / "ran").exists()


def test_a_requirement_stays_text(tmp_path):
    py = Interpreter(Policy.parse(""), workspace=tmp_path)
    texts = (
        "-rlist.txt",
        "--index-url=x",
        ".",
        "./a",
        "/a",
        "a.tar.gz",
        "a-1-py3-none-any.WHL",
        "a==1.zip",
        "a @ file:///a",
    )
    for text in (*texts, "git+https://example.com/a", "a b", "a\n-e.", "a; os_name=='posix'", "$HOME", "", "a" * 999):
        with pytest.raises(ValueError, match="not a package's name"):
            py.install("fine[extra] >=1, <2", text)
    with pytest.raises(TypeError, match="one or more"):
        py.install(["a"])


ANALYSES = {
    "pandas": """
        import pandas as pd
        sales = pd.read_csv("sales.csv")
        int(sales.sold.sum())
    """,
    "seaborn": """
        %matplotlib inline
        import matplotlib.pyplot as plt, seaborn as sns
        sns.barplot(sales, x="shop", y="sold")
        plt.show()
        plt.savefig("chart.png")
        30
    """,
    "sklearn": """
        from sklearn.cluster import KMeans
        from sklearn.ensemble import RandomForestRegressor
        from sklearn.model_selection import cross_val_score
        KMeans(2, n_init=2).fit(sales[["sold"]])
        forest = RandomForestRegressor(4, n_jobs=-1)
        15 * len(cross_val_score(forest, sales[["sold"]], sales.sold, cv=2, n_jobs=2))
    """,
    "polars": """
        import polars as pl
        pl.scan_csv("*.csv").group_by("shop").sum().collect().write_parquet("sums.parquet")
        pl.read_parquet("sums.parquet")["sold"].sum()
    """,
    "duckdb": """
        import duckdb
        with duckdb.connect("shop.db") as db:
            db.sql("create table t as select * from 'sales.csv'")
        duckdb.sql("select sum(sold) from sales").fetchall()[0][0]
    """,
    "openpyxl": """
        sales.to_excel("report.xlsx", index=False)
        int(pd.read_excel("report.xlsx").sold.sum())
    """,
}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("provider_name", ["auto", "landlock"])
def test_the_usual_libraries_work_under_the_agent_preset(provider_name, tmp_path):
    for name in ANALYSES:
        if not importlib.util.find_spec(name):
            cannot_run(f"{name} is not installed")
    with Interpreter(Policy.parse(f"preset=agent\nos-sandbox={provider_name}"), workspace=tmp_path) as py:
        py.files.write("sales.csv", "shop,sold\na,3\nb,7\na,9\nb,11\n")
        for name, code in ANALYSES.items():
            result = py.run(textwrap.dedent(code))
            assert (result.value, result.denials) == (30, []), (name, result.text)
            # Without namespaces lscpu cannot list /proc, and joblib says that it counts logical cores instead.
            is_known = (provider_name, name) == ("landlock", "sklearn") and "physical cores" in result.stderr
            assert is_known or not result.stderr, (name, result.text)
        assert py.files.list() == ["chart.png", "report.xlsx", "sales.csv", "shop.db", "sums.parquet"]
        py.files.remove("shop.db")
        with pytest.warns(RuntimeWarning, match="polars"), py.fork() as branch:
            results = {name: branch.run(textwrap.dedent(code)) for name, code in ANALYSES.items()}
        assert "polars cannot work" in results.pop("polars").text
        assert {name: result.value for name, result in results.items()} == dict.fromkeys(results, 30)
        assert py.run(textwrap.dedent(ANALYSES["sklearn"])).value == 30
