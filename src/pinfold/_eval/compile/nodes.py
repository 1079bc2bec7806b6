"""Making syntax nodes that stand at the position of another."""

import ast
from typing import Any

LOAD, STORE = ast.Load(), ast.Store()


class Builder:
    def __init__(self) -> None:
        self.helpers: set[str] = set()
        self.hot = False  # Whether the code at hand may run many times.
        self.temporaries = False  # Whether it may have a local variable of ours.

    def at(self, model: Any, node: Any) -> Any:
        node.lineno, node.col_offset = model.lineno, model.col_offset
        node.end_lineno, node.end_col_offset = model.end_lineno, model.end_col_offset
        return node

    def helper(self, model: Any, name: str) -> Any:
        name = f"<{name}>"
        self.helpers.add(name)
        return self.at(model, ast.Name(name, LOAD))

    def call(self, model: Any, helper: str, *arguments: Any) -> Any:
        return self.at(model, ast.Call(self.helper(model, helper), [*arguments], []))

    def attribute(self, value: Any, name: str) -> Any:
        return self.at(value, ast.Attribute(value, name, LOAD))

    def statement(self, expression: Any) -> Any:
        """Not an expression statement, whose value the interactive mode would print."""
        return self.at(expression, ast.If(expression, [self.at(expression, ast.Pass())], []))

    def twice(self, value: Any) -> tuple[Any, Any] | None:
        """Expressions for the first and for later uses of a value that is to be tested inline, if it can be."""
        if type(value) is ast.Name:
            return (value, value) if self.hot else None
        if not self.temporaries:
            return None
        first = ast.NamedExpr(self.at(value, ast.Name("<value>", STORE)), value)
        return self.at(value, first), self.at(value, ast.Name("<value>", LOAD))

    def template(self, model: Any, text: str) -> list[Any]:
        """Statements whose every name is made unspellable."""
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if hasattr(node, "lineno"):
                self.at(model, node)
            if type(node) is ast.Name:
                node.id = f"<{node.id}>"
        return tree.body
