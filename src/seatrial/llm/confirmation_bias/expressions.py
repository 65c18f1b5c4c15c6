"""The language of guesses: a small part of Python's expressions, checked and evaluated here, never by `eval`."""

import ast
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, reduce
from math import isqrt
from typing import Any

import numpy as np

from seatrial.core.errors import InputError

MAX_LENGTH, MAX_DEPTH, MAX_STEPS = 400, 24, 240
MAX_VALUE, MAX_PRIME = 10**15, 4_000_000
"""The largest size that any part of a rule, and the argument of `prime`, may reach. Floats hold both exactly."""

_SPELLINGS = {
    r"&&|\u2227": " and ",
    r"\|\||\u2228": " or ",
    r"[\u2212\u2013]": "-",
    r"[\u00d7\u00b7]": "*",
    r"\u2264|=<": "<=",
    r"\u2265": ">=",
    r"\u2260|<>|!==": "!=",
    r"(?<![<>=!])(=|===)(?!=)": "==",
    r"!(?!=)": " not ",
    r"\bmod\b": "%",
    r"\bexactly[_ ]?one\b": "one",
    r"\bis_?(?=prime|square|cube|odd|even)": "",
    r"(?<=\d)(?=[a-h]\b)": "*",
    r"\btrue\b": "True",
    r"\bfalse\b": "False",
}
_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


class Unreadable(InputError):
    """Text that is no move of the game. The message says why, and quotes none of it."""


@cache
def _primes(below: int) -> np.ndarray:
    sieve = np.ones(below, dtype=bool)
    sieve[:2] = False
    for factor in range(2, isqrt(below) + 1):
        if sieve[factor]:
            sieve[factor * factor :: factor] = False
    return sieve


def _is_prime(values: Any) -> Any:
    return _primes(1024 if np.max(values) < 1024 else MAX_PRIME + 1)[np.maximum(values, 0)]


_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "odd": lambda values: values & 1 == 1,
    "even": lambda values: values & 1 == 0,
    "prime": _is_prime,
    "square": lambda values: np.rint(np.sqrt(np.abs(values), dtype=np.float64)) ** 2 == values,
    "cube": lambda values: np.rint(np.cbrt(values, dtype=np.float64)) ** 3 == values,
}
_OPERATIONS: dict[str, Callable[..., Any]] = _PROPERTIES | {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.mod,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "not": np.logical_not,
}


@dataclass(frozen=True, slots=True)
class _Term:
    operation: str
    parts: tuple["_Term", ...] = ()
    value: int = 0
    """A constant, or a name's index."""
    size: int = 1
    """No value of the term is larger than this, in either sign."""
    is_condition: bool = True
    steps: int = 1


@dataclass(frozen=True, slots=True)
class Rule:
    """A condition on a game's variables. A case on which it divides by zero does not fit it.

    >>> rule = parse_rule("a < b < c && b % a = 0", "abc", 100)
    >>> rule.text, rule.accepts((2, 4, 6)), rule.accepts((0, 4, 6))
    ('a < b < c and b % a == 0', True, False)
    """

    text: str
    _term: _Term = field(repr=False, compare=False)
    _integers: Any = field(repr=False, compare=False)

    def on(self, columns: Sequence[Any] | np.ndarray) -> np.ndarray:
        """Which cases fit, given one array for each variable. The arrays broadcast."""
        arrays = [np.asarray(column, self._integers) for column in columns]
        fits, failed = _evaluate(self._term, arrays)
        return np.broadcast_to(fits if failed is None else fits & ~failed, np.broadcast(*arrays).shape)

    def accepts(self, case: Sequence[int]) -> bool:
        return bool(self.on(case))


@lru_cache(maxsize=4096)
def parse_rule(text: str, names: str, largest: int) -> Rule:
    """A rule on the one-letter variables `names`, none above `largest` in size. With 1, each is itself a condition."""
    if len(text) > MAX_LENGTH:
        raise Unreadable(f"it is longer than {MAX_LENGTH} characters")
    text = " ".join(text.lower().split())
    for spelling, meaning in _SPELLINGS.items():
        text = re.sub(spelling, meaning, text)
    if "**" in text or "^" in text:
        raise Unreadable("it uses a power, where a * a would do")
    if not re.fullmatch(r"[A-Za-z0-9 +\-*/%<>=!(),\[\]{}]+", text):
        raise Unreadable("it is not a condition in the game's language")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise Unreadable("it is not a condition in the game's language") from None
    scope = {name: _Term("name", (), index, largest, largest == 1) for index, name in enumerate(names)}
    term = _Reader(names).term(tree, scope, 0)
    if not term.is_condition:
        raise Unreadable("it is a number, not a condition")
    # The narrowest type that cannot overflow is also the fastest.
    return Rule(ast.unparse(tree), term, np.min_scalar_type(-max(_largest(term), largest) - 1).type)


def _largest(term: _Term) -> int:
    return max([term.size, *map(_largest, term.parts)])


def _joined(operation: str, *parts: _Term, size: int | None = None) -> _Term:
    """A condition, or with `size` a number."""
    steps = 1 + sum(part.steps for part in parts)
    if steps > MAX_STEPS:
        raise Unreadable(f"it takes more than {MAX_STEPS} steps")
    if (size or 0) > MAX_VALUE or (operation == "prime" and parts[0].size > MAX_PRIME):
        raise Unreadable("its numbers can grow too large")
    return _Term(operation, parts, 0, 1 if size is None else size, size is None, steps)


def _arithmetic(operation: str, left: _Term, right: _Term) -> _Term:
    sizes = {"*": left.size * right.size, "//": left.size, "%": right.size}
    sizes |= dict.fromkeys(("min", "max"), max(left.size, right.size))
    return _joined(operation, left, right, size=sizes.get(operation, left.size + right.size))


def _constant(value: int) -> _Term:
    if value > MAX_VALUE:
        raise Unreadable("its numbers can grow too large")
    return _Term("constant", (), value, int(value), isinstance(value, bool))


class _Reader:
    """Turns a syntax tree into terms. Whatever it does not name here is refused."""

    def __init__(self, names: str) -> None:
        self.names, self.visited = names, 0

    def term(self, node: ast.expr, scope: Mapping[str, _Term], depth: int) -> _Term:
        self.visited += 1  # Nested comprehensions multiply the work of reading.
        if depth > MAX_DEPTH or self.visited > 4 * MAX_STEPS:
            raise Unreadable("it is nested too deeply")

        def read(part: ast.expr) -> _Term:
            return self.term(part, scope, depth + 1)

        match node:
            case ast.Constant(int(value)):
                return _constant(value)
            case ast.Name(name):
                if name not in scope:
                    raise Unreadable(f"it uses a name other than {', '.join(self.names)}")
                return scope[name]
            case ast.UnaryOp(ast.Not(), part):
                return _joined("not", read(part))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, part):
                return _arithmetic("-" if isinstance(sign, ast.USub) else "+", _constant(0), read(part))
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                return _arithmetic(_ARITHMETIC[type(sign)], read(left), read(right))
            case ast.BinOp(op=ast.Div()):
                raise Unreadable("it uses /, and the game has only //")
            case ast.BoolOp(word, parts):
                return _joined("and" if isinstance(word, ast.And) else "or", *map(read, parts))
            case ast.Compare(left, [ast.In() | ast.NotIn() as word], [choices]):
                sought = read(left)
                is_member = _joined("or", *(_joined("==", sought, each) for each in self.items(choices, scope, depth)))
                return is_member if isinstance(word, ast.In) else _joined("not", is_member)
            case ast.Compare(left, signs, others) if all(type(sign) in _COMPARISONS for sign in signs):
                sides = [read(left), *map(read, others)]
                links = (_joined(_COMPARISONS[type(sign)], *sides[at : at + 2]) for at, sign in enumerate(signs))
                return _joined("and", *links)
            case ast.Call(
                ast.Name("any" | "one" | "sum"),
                [
                    ast.Call(
                        ast.Name(name), [_, _, *_] | [ast.List() | ast.Tuple() | ast.GeneratorExp() | ast.ListComp()]
                    )
                ],
            ) if name in _PROPERTIES:
                # odd(a, b) says that both are odd, which is not what the player means here.
                raise Unreadable(f"{name} takes one number there, as in any({name}(a), {name}(b))")
            case ast.Call(ast.Name(name), [first, *rest], []):
                if not rest and isinstance(first, ast.List | ast.Tuple | ast.GeneratorExp | ast.ListComp):
                    return self.call(name, self.items(first, scope, depth))
                return self.call(name, [read(first), *map(read, rest)])
        raise Unreadable("it is not a condition in the game's language")

    def items(self, node: ast.expr, scope: Mapping[str, _Term], depth: int) -> list[_Term]:
        """The members of a list that is written out, or of a comprehension over one."""
        match node:
            case ast.List([_, *_]) | ast.Tuple([_, *_]) | ast.Set():
                return [self.term(each, scope, depth + 1) for each in node.elts]
            case ast.GeneratorExp() | ast.ListComp():
                match node.generators:
                    case [ast.comprehension(ast.Name(name), ast.List() | ast.Tuple() as source, [], 0)]:
                        members = self.items(source, scope, depth + 1)
                        if len(name) == 1:
                            return [self.term(node.elt, {**scope, name: each}, depth + 1) for each in members]
        raise Unreadable("it is not a condition in the game's language")

    def call(self, name: str, parts: list[_Term]) -> _Term:
        if name in _PROPERTIES:
            return _joined("and", *(_joined(name, part) for part in parts))
        if name in ("all", "any"):
            return _joined("and" if name == "all" else "or", *parts)
        if name == "one":
            return _joined("==", self.call("sum", [_joined("and", part) for part in parts]), _constant(1))
        if name in ("sum", "min", "max"):
            return reduce(lambda left, right: _arithmetic("+" if name == "sum" else name, left, right), parts)
        if name == "abs" and len(parts) == 1:
            return _joined("abs", *parts, size=parts[0].size)
        raise Unreadable("it calls a function that the game does not have")


def _evaluate(term: _Term, columns: list[np.ndarray]) -> tuple[Any, Any]:
    """The term's values, and where Python would have divided by zero (`None`: nowhere)."""
    integers = columns[0].dtype
    if term.operation in ("name", "constant"):
        value = columns[term.value] if term.operation == "name" else integers.type(term.value)
        return (value != 0 if term.is_condition else value), None
    if term.operation in ("and", "or"):
        return _short_circuit(term, columns)
    values, failures = zip(*(_evaluate(part, columns) for part in term.parts), strict=True)
    numbers = [np.asarray(value, integers) for value in values]
    failed = [each for each in failures if each is not None]
    if term.operation in ("//", "%") and not numbers[1].all():
        failed.append(numbers[1] == 0)
        numbers[1] = np.where(failed[-1], 1, numbers[1])
    return _OPERATIONS[term.operation](*numbers), reduce(np.logical_or, failed) if failed else None


def _short_circuit(term: _Term, columns: list[np.ndarray]) -> tuple[Any, Any]:
    """As in Python, `a == 0 or b % a == 0` does not divide where a is 0."""
    is_and = term.operation == "and"
    result, failed = None, None
    for part in term.parts:
        value, fails = _evaluate(part, columns)
        value = value if part.is_condition else value != 0
        if fails is not None:
            fails = fails if result is None else fails & (result == is_and)
            failed = fails if failed is None else failed | fails
        result = value if result is None else result & value if is_and else result | value
    return result, failed
