"""Straight-line Python functions, generated for the hot path.

A whole call may take about a microsecond of Python, which a loop over its arguments would use up. So guards and
launches are written out, as `dataclasses` writes `__init__`. Only opreg's own templates become source: every
value enters as a closure variable, and so one compiled function serves all plans of the same structure.
"""

from collections.abc import Callable
from functools import lru_cache
from string import Template
from typing import Any

from opreg.dispatch.call import Path


class Code:
    """The body of a function that takes an op's arguments by position, as `a0, a1, ...`."""

    def __init__(self, arity: int) -> None:
        self._arity = arity
        self._lines: list[tuple[str, ...]] = []
        self._values: list[Any] = []

    def add(self, line: str, **values: Any) -> None:
        """Append a line. In it `$name` stands for the keyword of that name, and `$args` for the arguments."""
        self._lines.append((line, *values))
        self._values += values.values()

    def build(self, name: str) -> Callable[..., Any]:
        return _compile(name, self._arity, tuple(self._lines))(*self._values)


@lru_cache(maxsize=256)
def variable(path: Path) -> str:
    """The generated code's name for the argument at `path`."""
    return f"a{path[0]}" + "".join(f"[{index}]" for index in path[1:])


@lru_cache(maxsize=1024)
def _compile(name: str, arity: int, lines: tuple[tuple[str, ...], ...]) -> Callable[..., Any]:
    args = ", ".join(f"a{i}" for i in range(arity))
    closure, body = [], []
    for number, (line, *keywords) in enumerate(lines):
        names = {keyword: f"{keyword}_{number}" for keyword in keywords}
        closure += names.values()
        body.append(f"  {Template(line).substitute(names, args=args)}")
    source = "\n".join([f"def make({', '.join(closure)}):", f" def {name}({args}):", *body, f" return {name}"])
    namespace: dict[str, Any] = {}
    exec(compile(source, f"<opreg {name}>", "exec"), namespace)
    return namespace["make"]
