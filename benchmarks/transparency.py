"""Runs CPython's own tests plainly and under a wide policy, and lists each test whose result differs.

    python -m benchmarks.transparency [--providers landlock,unshare] [--jobs N] [MODULE ...]

It needs a Python with the `test` package, and moves itself into a network namespace that has only loopback.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.timing import ENVIRONMENT, PINFOLD

MODULES = """
argparse array ast asyncio.test_base_events asyncio.test_events asyncio.test_locks asyncio.test_queues
asyncio.test_selector_events asyncio.test_sendfile asyncio.test_server asyncio.test_sock_lowlevel asyncio.test_streams
asyncio.test_subprocess asyncio.test_threads asyncio.test_unix_events atexit base64 builtin bz2 cmd_line_script codecs
collections compileall concurrent_futures.test_thread_pool configparser contextlib copy csv ctypes dataclasses dbm_dumb
email epoll exceptions fcntl file filecmp fileinput fileio fnmatch fork1 ftplib functools genericpath getpass gettext
glob gzip hashlib http_cookiejar httplib httpservers import importlib inspect json largefile linecache locale logging
lzma mailbox mimetypes mmap modulefinder netrc os pathlib pickle pkg pkgutil poll posix posixpath py_compile queue
random re resource runpy sched select selectors shelve shlex shutil signal socketserver sqlite3 ssl stat subprocess
sys tarfile tempfile thread threadedtempfile threading threading_local time timeit tomllib traceback typing
unicode_file urllib urllib2_localnet uuid wait4 warnings wsgiref xml_etree zipapp zipfile zipimport zlib zoneinfo
""".split()

WIDE_POLICY = """
python-import=*
python-api=ALLOW:*
env=*=${*}
expose-ro=/
exec=/
expose-rw=.
expose-rw=/dev/ptmx
expose-rw=/dev/pts
net=ALLOW|*|*|*|*
"""

# Runs one module and writes {test id: passed}. Tests that skip themselves, as for privileges, are in neither count.
DRIVER = """
import json, sys, unittest
import test.support
test.support.use_resources = []
test.support.verbose = 0
results = {}

class Result(unittest.TestResult):
    def addSuccess(self, test):
        results.setdefault(test.id(), "")
    def addError(self, test, error):
        results[test.id()] = self._exc_info_to_string(error, test)[-1500:]
    addFailure = addError
    def addSkip(self, test, reason):
        results[test.id()] = "skipped: " + reason
    def addSubTest(self, test, subtest, error):
        if error:
            self.addError(test, error)

if __name__ == "__main__":
    import os
    report, pid = os.path.abspath("results.json"), os.getpid()
    os.mkdir("work")
    os.chdir("work")
    try:
        unittest.defaultTestLoader.loadTestsFromName(sys.argv.pop(1)).run(Result())
    finally:
        if os.getpid() == pid:
            with open(report, "w") as file:
                json.dump(results, file)
"""
SECONDS_FOR_A_MODULE = 400
_MAX_PRINTED = 100


def run_module(module: str, provider: str | None) -> dict[str, str]:
    """Each test's failure, or "" where it passed."""
    name = f"test.test_{module}"
    with tempfile.TemporaryDirectory() as scratch:
        policy, folder = Path(scratch, "policy"), Path(scratch, "run")
        folder.mkdir()
        policy.write_text(WIDE_POLICY)
        (folder / "driver.py").write_text(DRIVER)
        python = [PINFOLD, "run", f"--policy={policy}", f"--os-sandbox={provider}"] if provider else [sys.executable]
        # Without capabilities, so that root's plain run leaves out the tests that need privileges. Root needs
        # CAP_SETFCAP to stay root in a user namespace.
        command = ["setpriv", "--bounding-set=-all,+setfcap", "--inh-caps=-all", *python, "driver.py", name]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        timeout = ["timeout", "--kill-after=10", str(SECONDS_FOR_A_MODULE)]
        subprocess.run([*timeout, *command], cwd=folder, env=ENVIRONMENT, start_new_session=True, **quiet)
        report = folder / "results.json"
        return json.loads(report.read_text()) if report.exists() else {}


def compare(modules: list[str], providers: list[str], jobs: int) -> dict[str, tuple[int, dict[str, str]]]:
    """For each provider: how many tests pass plainly, and those of them that do not pass under it."""
    runs = [(module, provider) for module in modules for provider in (None, *providers)]
    with ThreadPoolExecutor(jobs) as pool:
        results = dict(zip(runs, pool.map(lambda run: run_module(*run), runs), strict=True))
    passing = [(module, test) for module in modules for test, failure in results[module, None].items() if not failure]
    summary = {}
    for provider in providers:
        outcomes = {test: results[module, provider].get(test, "did not run") for module, test in passing}
        summary[provider] = len(outcomes), {test: failure for test, failure in outcomes.items() if failure}
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", default=MODULES)
    parser.add_argument("--providers", default="landlock,unshare")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--json", type=Path, help="write each difference, with its traceback, to this file")
    options = parser.parse_args()
    _enter_loopback_namespace()
    summary = compare(options.modules, options.providers.split(","), options.jobs)
    for provider, (total, differences) in summary.items():
        if not total:
            parser.error("no test of these modules passes plainly; name a module without test_, as in `os`")
        for test, failure in list(differences.items())[:_MAX_PRINTED]:
            print(f"{provider}: {test}: {failure.strip().splitlines()[-1][:150]}")
        same = total - len(differences)
        print(f"{provider}: {same} of {total} tests in {len(options.modules)} modules, {same / total:.2%}")
    if options.json:
        options.json.write_text(json.dumps(summary, indent=1))


def _enter_loopback_namespace() -> None:
    if os.environ.get("PINFOLD_BENCHMARK_NAMESPACE") != os.readlink("/proc/self/ns/net"):
        as_user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
        script = 'ip link set lo up && PINFOLD_BENCHMARK_NAMESPACE=$(readlink /proc/self/ns/net) exec "$@"'
        command = [sys.executable, "-m", "benchmarks.transparency", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", *as_user, "--net", "sh", "-c", script, "sh", *command])


if __name__ == "__main__":
    main()
