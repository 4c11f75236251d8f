"""GBNF, the `root ::= ...` notation of llama.cpp and XGrammar, to llguidance's Lark.

The two have the same operators, so a rule is translated word by word. A rule that reaches no recursion becomes a
terminal, which llguidance runs as one automaton: far faster than its parser, and with no guess at where a part ends.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

WORD = re.compile(
    r"""\s+ | \#[^\n]*
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | (?P<text>"(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*')
    | (?P<set>\[(?:[^]\\]|\\.)*\])
    | (?P<count>\{\s*\d+\s*(?:,\s*(?:\d+\s*)?)?\} | [*+?])
    | (?P<mark>[()|.])""",
    re.VERBOSE | re.DOTALL,
)
CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
CONTROLS = {"a": "\a", "b": "\b", "e": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "0": "\0"}

# Its kind, by the groups of WORD, and its spelling.
Word = tuple[str, str]


def is_gbnf(text: str) -> bool:
    """Whether it opens with a GBNF rule."""
    position = 0
    while (match := WORD.match(text, position)) and not match.lastgroup:
        position = match.end()
    return match is not None and match.lastgroup == "head"


def gbnf_to_lark(text: str) -> str:
    """For a text that `is_gbnf`. Raises ValueError."""
    rules: dict[str, list[Word]] = {}
    for kind, spelling in _words(text):
        if kind != "head":
            next(reversed(rules.values())).append((kind, spelling))
        elif spelling in rules:
            raise ValueError(f"the rule {spelling!r} is defined twice")
        else:
            rules[spelling] = []
    uses = {name: {spelling for kind, spelling in words if kind == "name"} for name, words in rules.items()}
    if missing := {"root"}.union(*uses.values()).difference(rules):
        raise ValueError(f"the rule {min(missing)!r} is not defined")
    regular = _regular_rules(uses)
    names = {name: f"{'T' if name in regular else 'r'}{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(_translate(name, words, names))}" for name, words in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def lark_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _words(text: str) -> Iterator[Word]:
    position = 0
    while position < len(text):
        if (match := WORD.match(text, position)) is None:
            line = text.count("\n", 0, position) + 1
            raise ValueError(f"cannot read {text[position : position + 20]!r} in line {line}")
        if match.lastgroup:
            yield match.lastgroup, match[match.lastgroup]
        position = match.end()


def _regular_rules(uses: dict[str, set[str]]) -> set[str]:
    users, waiting = defaultdict(list), {name: len(used) for name, used in uses.items()}
    for name, used in uses.items():
        for other in used:
            users[other].append(name)
    found = [name for name, count in waiting.items() if not count]
    for name in found:  # which grows
        for user in users[name]:
            waiting[user] -= 1
            if not waiting[user]:
                found.append(user)
    return set(found)


def _translate(rule: str, words: list[Word], names: dict[str, str]) -> Iterator[str]:
    depth, empty = 0, True
    for kind, spelling in words:
        if empty and spelling in ("|", ")"):
            yield '""'
        if empty and kind == "count":
            raise ValueError(f"{spelling!r} repeats nothing in the rule {rule!r}")
        empty = spelling in ("|", "(")
        depth += (spelling == "(") - (spelling == ")")
        if depth < 0:
            break
        if kind == "name":
            yield names[spelling]
        elif kind == "text":
            yield lark_literal("".join(map(_character, CHARACTER.findall(spelling[1:-1]))))
        elif kind == "set":
            yield _character_set(spelling[1:-1])
        else:
            yield "/(?s:.)/" if spelling == "." else "".join(spelling.split())
    if depth:
        raise ValueError(f"the brackets of the rule {rule!r} do not match")
    if empty:
        yield '""'


def _character_set(inside: str) -> str:
    """Spells characters by number, since many mean more in a regular expression's set than in GBNF's."""
    parts = CHARACTER.findall(inside.removeprefix("^"))
    spelled = ["^"] if inside.startswith("^") else []
    for index, part in enumerate(parts):
        is_range = part == "-" and 0 < index < len(parts) - 1
        is_class = part in (r"\d", r"\s", r"\w")
        spelled.append(part if is_range or is_class else f"\\x{{{ord(_character(part)):x}}}")
    return f"/[{''.join(spelled)}]/"


def _character(spelling: str) -> str:
    if len(spelling) > 2:
        return chr(min(int(spelling[2:], 16), 0x110000))  # ValueError past Unicode's end
    if len(spelling) == 2 and spelling[1].isalnum():
        if spelling[1] not in CONTROLS:
            raise ValueError(f"unknown escape {spelling}")
        return CONTROLS[spelling[1]]
    return spelling[-1]
