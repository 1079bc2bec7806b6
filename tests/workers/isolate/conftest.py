import pytest

PARSER = """
    import os, socket

    imported_in = os.environ.get("WHERE")

    class Error(ValueError): pass
    class Document:
        def __init__(self, text): self.words = text.split()
        def __iter__(self): return iter(self.words)

    def parse(text):
        if not text:
            raise Error("empty")
        return text.split()
    def read(path): return open(path).read()
    def write(path): open(path, "w").close()
    def variable(name): return os.environ.get(name)
    def connect(port): socket.create_connection(("127.0.0.1", port)).close()
    def run(source): return eval(source)
    def crash(): os._exit(3)
    def hang():
        while True: pass
"""
ATTEMPT = """
def attempt(action, *arguments):
    try:
        print(action(*arguments))
    except Exception as error:
        print(type(error).__name__)
"""


@pytest.fixture
def with_parser(project):
    """Runs code under `isolate=parser|parser.policy`, with `attempt(action, *arguments)` defined."""

    def run(code, rules="", package_rules="", **keywords):
        project.write("parser.policy", f"python-import=os, socket\n{package_rules}")
        project.write("attempt.py", ATTEMPT)
        project.write("code.txt", code)
        source = "from attempt import attempt\n" + (project / "code.txt").read_text()
        return project.run(source, f"isolate=parser|parser.policy\npython-import=attempt\n{rules}", **keywords)

    project.write("parser/__init__.py", PARSER)
    project.write("parser/extra.py", "NAME = 'extra'")
    return run
