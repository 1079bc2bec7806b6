"""Fuzz the eval checker and rewriter: python fuzz/eval_checker.py -max_total_time=600

Any text is compiled or refused with EvalSyntaxRejected. What Python compiles is refused only for a stated rule, never
because the rewritten tree is invalid, and accepted source holds no closed name. Nothing is run.
"""

import ast
import sys
import warnings

import atheris

with atheris.instrument_imports(include=["pinfold"]):
    from pinfold._errors import EvalSyntaxRejected
    from pinfold._eval.evaluation import language_of
    from pinfold._policy import Policy
    from pinfold._policy.language.eval_rules import SEALED

POLICIES = [
    "eval-preset=agent",
    "eval-preset=expression\neval-attribute=dict-keys",
    "eval-preset=agent\neval-attribute=*\neval-magic=*",
    "",
]
LANGUAGES = [language_of(Policy.parse(text), "") for text in POLICIES]
# Bytes alone seldom make valid Python, so half of the inputs choose from a grammar.
ATOMS = "a b 1 2.5 'x' ... None len str super __class__ __x __globals__ open \uff4fpen".split()
EXPRESSIONS = """
    (E+E) (E*E) (E**E) (E%E) (E//E) (E<<E) (-E) (E<E) E(E) E(*E,**E) sum(E~for~a~in~E) str(E) E[E] E[E:E] [*E,E] {E:E}
    (E).upper (E).join (E).x (E).__x (E).__len__ (E).gi_frame (a:=E) (lambda~a=E:E) [E~for~T~in~E~if~E] (E~for~T~in~E)
    {E:E~async~for~T~in~E} (yield~E) (await~E) f"{(E)!r:>{(E)}}" (E~if~E~else~E) a(E) [E~for~a~in~range(E)]
""".split()
TARGETS = "a (E).x (E).__x E[E] E[E:E] (T,*T) __builtins__".split()
PATTERNS = "_ a 1 a.b a.b.__x a() a.b(P) a(P,x=P) [P,*b] {a.b:P,**b} (P|P) (P~as~b)".split()
STATEMENTS = """
    E T=E T+=E T*=E T**=E T:E=E del~T return~E raise~E assert~E break global~a import~math from~os~import~* "text"
    from~__future__~import~annotations type~a[b:E]=E if~E:B for~T~in~E:B async~for~T~in~E:B while~E:B with~E~as~T:B
    try:Bexcept~E:B try:Bfinally:B try:Bexcept*E:B def~a(b:E=E)->E:B async~def~a():B def~a[b](c:E):B class~a(E):B
    for~a~in~range(E):B def~a(b):;~return~a(b)+E nonlocal~a yield~E
    @E;def~a():B match~E:;~case~P~if~E:~pass
""".split()
GRAMMAR = {"E": ATOMS + EXPRESSIONS, "T": TARGETS, "P": PATTERNS, "S": STATEMENTS}


def expand(symbol: str, choices: list[int], depth: int = 0) -> str:
    if symbol == "B":
        lines = "\n".join(expand("S", choices, depth + 1) for _ in range(2)).split("\n")
        return "".join(f"\n {line}" for line in lines if line) + "\n"
    if symbol not in GRAMMAR:
        return {"~": " ", ";": "\n"}.get(symbol, symbol)
    if not choices or depth > 12:
        return "a"
    form = GRAMMAR[symbol][choices.pop() % len(GRAMMAR[symbol])]
    return "".join(expand(each, choices, depth + 1) for each in form)


def python_compiles(source: str, mode: str) -> bool:
    try:
        compile(source, "<fuzz>", mode)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def one_input(data: bytes) -> None:
    if not data:
        return
    language, mode = LANGUAGES[data[0] & 3], ("exec", "exec", "eval", "single")[data[0] >> 2 & 3]
    if data[0] & 16:
        source = data[1:].decode("utf-8", "surrogateescape")
    else:
        source = expand("E" if mode == "eval" else "S", list(data[:0:-1])) + "\n"
    try:
        language.compile(source, mode, (), private=bool(data[0] & 32) and mode != "single")
    except EvalSyntaxRejected as error:
        assert error.denials or not python_compiles(source, mode), f"{error}\n{source}"
        assert not error.denials or all(line.isprintable() for line in error.msg.split("\n"))
        return
    assert python_compiles(source, mode), source
    for node in ast.walk(ast.parse(source)):
        assert getattr(node, "attr", None) not in SEALED, source
        assert not (isinstance(node, ast.Name) and node.id in SEALED and node.id.startswith("__")), source


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
