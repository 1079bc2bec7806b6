import sys

import pytest

from pinfold._policy.language import call_table

EVERY_IMPORT = "python-import=*\n"
DENIED = "RuleApiPermissionError"

# A harmless use of entries of each category. Those that change identity name the one that the process already has.
USES = {
    "os.system": "os.system('true')",
    "os.popen": "os.popen('true').close()",
    "os.fork": "os.fork() or os._exit(0)",
    "os.posix_spawn": "os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0)",
    "os.posix_spawnp": "os.waitpid(os.posix_spawnp('true', ['true'], {}), 0)",
    "os.spawnlp": "os.spawnlp(os.P_WAIT, 'true', 'true')",
    "subprocess.run": "subprocess.run(['true'])",
    "subprocess.getoutput": "subprocess.getoutput('true')",
    "multiprocessing.Process.start": "multiprocessing.get_context('fork').Process().start()",
    "os.kill": "posix.kill(os.getpid(), 0)",
    "os.nice": "os.nice(0)",
    "signal.alarm": "_signal.alarm(0)",
    "signal.raise_signal": "signal.raise_signal(signal.SIGCHLD)",
    "resource.setrlimit": "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))",
    "os.setuid": "os.setuid(os.getuid())",
    "os.umask": "posix.umask(0o22)",
    "threading.Thread.start": "threading.Thread().start()",
    "threading.settrace": "threading.settrace(None)",
    "_thread.start_new_thread": "_thread.start_new(int, ())",
    "ctypes.CDLL": "ctypes.CDLL(None).getpid()",
    "_ctypes.dlsym": "ctypes.pythonapi.Py_GetVersion",
    "ctypes.cast": "ctypes.cast(0, ctypes.c_void_p)",
    "ctypes.memset": "ctypes.memset(ctypes.create_string_buffer(1), 0, 1)",
    "ctypes.string_at": "ctypes.string_at(b'x', 1)",
    "ctypes.from_address": "ctypes.c_char.from_address(id(None))",
    "importlib.reload": "importlib.reload(gc)",
    "sys.settrace": "sys.settrace(None)",
    "sys.addaudithook": "sys.addaudithook({}.get)",
    "gc.get_objects": "gc.get_objects()",
    "faulthandler.enable": "faulthandler.enable()",
    "pickle.loads": "pickle.loads(pickle.dumps(int)), pickle._loads(pickle.dumps(int))",
    "pickle.Unpickler": "pickle.Unpickler(io.BytesIO(pickle.dumps(int))).load()",
}
EVERY_USE = (
    "import _signal, _thread, ctypes, faulthandler, gc, importlib, io, multiprocessing, os, pickle, posix, resource\n"
    "import signal, subprocess, sys, threading\n"
) + "".join(f"print({name!r}, attempt(lambda: ({use})), flush=True)\n" for name, use in USES.items())


def allowed(run, rules):
    outcomes = dict(line.split() for line in run(EVERY_USE, EVERY_IMPORT + rules).output.splitlines())
    assert outcomes.keys() == USES.keys() and set(outcomes.values()) <= {"ok", DENIED}
    return {name for name, outcome in outcomes.items() if outcome == "ok"}


def test_all_are_denied_by_default(run):
    assert allowed(run, "") == set()


@pytest.mark.parametrize("category", [name for name in call_table.CATEGORIES if name != "dynamic-code"])
def test_a_category_allows_its_own_and_no_others(run, category):
    expected = {name for name in USES if call_table.category_of(name) == category}
    assert expected and allowed(run, f"python-api=ALLOW:{category}") == expected


def test_a_grant_covers_what_the_function_calls_for_itself(run):
    names = {"subprocess.run", "os.spawnlp", "threading.Thread.start", "ctypes.CDLL", "multiprocessing.Process.start"}
    names |= {"pickle.loads", "os.popen"}
    also = {"subprocess.getoutput", "_ctypes.dlsym"}  # The one goes through run, the other through a CDLL.
    assert allowed(run, "".join(f"python-api=ALLOW:{name}\n" for name in names)) == names | also


def test_a_function_rule_beats_its_category(run):
    rules = "python-api=ALLOW:*\npython-api=DENY:posix.system\npython-api=DENY:subprocess.Popen"
    assert USES.keys() - allowed(run, rules) == {"os.system", "os.popen", "subprocess.run", "subprocess.getoutput"}


def test_the_denial_names_the_function_that_the_program_called(run):
    result = run("import threading\nthreading.Thread().start()", EVERY_IMPORT)
    assert "RuleApiPermissionError: cannot call 'threading.Thread.start'" in result.stderr
    assert result.stderr.endswith("to allow it, add: python-api=ALLOW:threading.Thread.start\n")
    assert "_guards" not in result.stderr


def test_a_grant_does_not_cover_the_code_that_the_function_runs(run):
    code = """
        import multiprocessing, os, pickle
        class Payload:
            def __reduce__(self):
                return os.umask, (0o22,)
        data = pickle.dumps(Payload())
        print(attempt(pickle.loads, data), attempt(pickle._loads, data), flush=True)
        child = multiprocessing.get_context("fork").Process(target=os.umask, args=(0o22,))
        child.start(), child.join()
        print(child.exitcode)
    """
    policy = EVERY_IMPORT + "python-api=ALLOW:deserialization\npython-api=ALLOW:multiprocessing.Process.start"
    assert run(code, policy).output.split() == [DENIED, DENIED, "1"]
    assert run(code, policy + "\npython-api=ALLOW:os.umask").output.split() == ["ok", "ok", "0"]


def test_reloading_and_fresh_copies_undo_nothing(run):
    code = """
        import _imp, _signal, _socket, builtins, importlib, importlib.util, os, posix, signal, socket, sys, threading
        for module in (posix, os, _signal, signal, builtins, importlib, _socket, socket, _imp):
            importlib.reload(module)
        spec = importlib.util.find_spec("posix")
        copies = [os, posix, importlib.util.module_from_spec(spec), _imp.create_builtin(spec)]
        for name in ("posix", "_signal", "_thread", "_socket"):
            del sys.modules[name]
        import _signal, _socket, _thread, posix
        for module in (*copies, posix):
            print(attempt(module.umask, 0o22), attempt(module.system, "true"), attempt(module.mkfifo, "fifo"))
        print(attempt(_signal.alarm, 0), attempt(_thread.start_new_thread, int, ()), attempt(_socket.socket().listen))
        print(attempt(__import__, "json"), attempt(importlib.import_module, "json"))
    """
    policy = (
        "python-import=_imp, _signal, _socket, _thread, builtins, importlib, os, posix, signal, socket, sys, threading"
    )
    outcomes = run(code, policy + "\npython-api=ALLOW:importlib.reload").output.split()
    assert len(outcomes) == 20 and all(outcome.startswith("Rule") for outcome in outcomes)


def test_a_subinterpreter_is_no_way_out(run):
    module = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    code = f"import {module} as interpreters\nprint(attempt(interpreters.create))"
    assert run(code, EVERY_IMPORT).output == DENIED


def test_importing_ctypes_and_using_buffers_need_no_grant(run):
    code = "import ctypes\nprint(ctypes.c_char.from_buffer(bytearray(b'ab'), 1).value)"
    assert run(code, "python-import=ctypes").output == "b'b'"


def test_what_pinfold_calls_for_a_user_is_the_programs_call(run):
    code = """
        import os, pinfold._python.callers as callers
        print(attempt(callers.call_as_program, os.umask, 0o22), attempt(callers.call_as_program, __import__, "json"))
    """
    assert run(code, "python-import=os").output == f"{DENIED} RuleModuleNotFoundError"


def test_listeners_hear_of_caught_denials(run):
    code = """
        import os
        from pinfold._python import denials
        heard = []
        stop = denials.listen(heard.append)
        attempt(os.umask, 0), attempt(__import__, "json"), attempt(open, "x", "w"), os.getenv("TOKEN")
        stop()
        attempt(os.nice, 0)
        print(*[denial.action for denial in heard])
    """
    assert run(code, "python-import=os").output == "call import write env"


def test_a_guard_taken_out_of_sys_modules_still_guards(run):
    code = """
        import os, sys
        attempt(os.nice, 0)
        for name in [name for name in sys.modules if name.startswith("pinfold._python.")]:
            del sys.modules[name]
        print(attempt(os.umask, 0o22), attempt(__import__, "json"), attempt(open, "x", "w"))
    """
    assert "ok" not in run(code, "python-import=os, sys").output.split()
