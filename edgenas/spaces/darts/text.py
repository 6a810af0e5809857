"""Reads and writes DARTS `Genotype(normal=[...], ...)` text, which is parsed and never executed."""

import ast
import re
from typing import Any, NamedTuple

from edgenas.core.errors import EdgenasError
from edgenas.spaces.darts.cells import Wiring

_FIELDS = ("normal", "normal_concat", "reduce", "reduce_concat")
_START = re.compile(r"\bGenotype\s*\(")
_ASSIGNED_NAME = re.compile(r"(\w+)[ \t]*=[ \t]*(?:\w+\.)?$")
_BRACKET_OR_COMMENT = re.compile(r"[()]|#[^\n]*")
_MAX_GENOTYPE_LENGTH = 10_000
_MAX_PREFIX_LENGTH = 80
_TO_ASCII = str.maketrans("\u2018\u2019\u201c\u201d\u00a0", "''\"\" ")


class GenotypeMatch(NamedTuple):
    """A parsed genotype, its line number, and the number of genotypes in the text."""

    wirings: dict[str, Any]
    """The `normal` and `reduce` of a network's JSON form."""
    line: int
    genotype_count: int


def find_genotype(text: str) -> GenotypeMatch | None:
    """Return the last genotype in `text`, since a search log ends with its result, or None."""
    starts = [match.start() for match in _START.finditer(text)]
    starts = [start for start in starts if not _is_in_comment(text, start)] or starts
    if not starts:
        return None
    prefixes = (_get_prefix(text, start) for start in starts)
    names = list(dict.fromkeys(match[1] for match in map(_ASSIGNED_NAME.search, prefixes) if match))
    if len(names) > 1:
        raise EdgenasError(
            f"it defines several genotypes ({', '.join(names[:8])}). Copy one to a separate file"
        )
    start = starts[-1]
    line = text.count("\n", 0, start) + 1
    try:
        fields = _parse_call(text[start : start + _MAX_GENOTYPE_LENGTH].translate(_TO_ASCII))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise EdgenasError(f"the Genotype on line {line} cannot be parsed: {reason}") from error
    wirings = {
        kind: {"edges": fields[kind], "concat": fields[f"{kind}_concat"]}
        for kind in ("normal", "reduce")
    }
    return GenotypeMatch(wirings, line, len(starts))


def format_genotype(normal: Wiring, reduce: Wiring) -> str:
    """Return the `Genotype(...)` text of two wirings."""
    values = (normal.edges, normal.concat, reduce.edges, reduce.concat)
    pairs = zip(_FIELDS, values, strict=True)
    return f"Genotype({', '.join(f'{name}={list(value)}' for name, value in pairs)})"


def _get_prefix(text: str, index: int) -> str:
    return text[max(index - _MAX_PREFIX_LENGTH, 0) : index]


def _is_in_comment(text: str, index: int) -> bool:
    return _get_prefix(text, index).rpartition("\n")[2].lstrip().startswith("#")


def _parse_call(text: str) -> dict[str, Any]:
    depth = 0
    for token in _BRACKET_OR_COMMENT.finditer(text):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            break
    else:
        raise ValueError("the closing parenthesis is missing")
    call = ast.parse(text[: token.end()], mode="eval").body
    assert isinstance(call, ast.Call)
    keywords = ((keyword.arg, keyword.value) for keyword in call.keywords)
    arguments = [*zip(_FIELDS, call.args, strict=False), *keywords]
    names = [str(name) for name, _ in arguments]
    if sorted(names) != sorted(_FIELDS) or len(call.args) > len(_FIELDS):
        raise ValueError(f"its fields must be {', '.join(_FIELDS)}")
    return {name: _evaluate_node(node) for name, (_, node) in zip(names, arguments, strict=True)}


def _evaluate_node(node: ast.expr) -> Any:
    match node:
        case ast.List(elts=items) if all(_is_edge_group(item) for item in items):
            return [edge for item in items for edge in _evaluate_node(item)]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [*map(_evaluate_node, items)]
        case ast.Constant("none"):
            raise ValueError("the op 'none' is valid only in a supernet, not in a derived cell")
        # The repr of a NumPy 2 scalar.
        case ast.Call(func=ast.Attribute(attr="int64" | "int32" | "str_"), args=[inner]):
            return _evaluate_node(inner)
        case ast.Call(func=ast.Name("list"), args=[inner], keywords=[]):
            return _evaluate_node(inner)
        case ast.Call(func=ast.Name("range"), args=bounds, keywords=[]):
            return list(range(*map(ast.literal_eval, bounds))[:100])
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError("only lists, strings, numbers and range() are allowed") from None


def _is_edge_group(node: ast.expr) -> bool:
    """Return whether `node` is a list of one cell node's edges, as some implementations write."""
    return isinstance(node, ast.List) and {*map(type, node.elts)} == {ast.Tuple}
