"""Takes the user's data out of text that outlives the session.

Quotes are the mark: a value becomes text through `repr`, and whatever is quoted goes unless the
source spells it too. So a new message or guard is safe without being listed here. An error's
message goes as a whole, as anyone may have worded it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

HIDDEN = "…"

# An apostrophe follows a word. A quote that is never closed runs to the end of the line.
_QUOTED = r"""(?<![\w`)\]])b?(?P<quote>['"])(?P<content>(?:\\.|(?!(?P=quote)).)*)(?P=quote)?"""
_STRING = re.compile(_QUOTED)
_STRING_OR_NUMBER = re.compile(_QUOTED + r"|(?<![\w.])(?<!\w:)-?\d+\.?\d*(?:e[-+]?\d+)?j?")
_WORD = re.compile(r"\w+")
_CHECK_LABEL = re.compile(
    r"(axis \d+ of )?the (value|shape of the result|result) of (`[^`]*`|a tensor|\w+)( at .+:\d+)?"
)
_ERROR = re.compile(
    r"(\b(?:raised|raises|failed with|dropped:) [A-Za-z_]\w*|\b\w*(?:Error|Exception))[:(].*", re.S
)
_FAILED_CHECK = re.compile(r"((?<!shape of )the (?:value|result) of .*? changed) from (.*)", re.S)
_TRUTH_VALUES = re.compile(r"(?:True|False|to|[\[\],. ])*")
_ELEMENTS = re.compile(r", such as \S+ for [^\s;]*[^\s;.]")
# `repr` prefers single quotes, so these are the printer's own: types, symbols, `float("inf")`.
_OWN_QUOTE = '"'
_OWN_WORDS = frozenset({
    "absent", "present", "changed", "another", "different", "one object", "some are one object",
    "cpu", "cuda", "none", "mean", "sum", "tanh", "floor", "trunc", "constant", "__dict__", "",
})  # fmt: skip


class Redactor:
    """`source` is the text that the reader gets anyway."""

    def __init__(self, source: Iterable[str] = ()) -> None:
        self._source = "\n".join(source)
        self._words = _OWN_WORDS | set(_WORD.findall(self._source))

    def prose(self, text: str, *, hide_numbers: bool = False) -> str:
        text = _ERROR.sub(rf"\1: {HIDDEN}", text)
        text = _FAILED_CHECK.sub(lambda m: m[0] if are_truth_values(m[2]) else m[1], text)
        return self._literals(_ELEMENTS.sub("", text), self._words, hide_numbers)

    def code(self, text: str, *, hide_numbers: bool = False) -> str:
        """Generated Python. Its lines keep their numbers, and whole-line comments quote source."""
        if "'" not in text and not hide_numbers:
            return text
        lines = text.split("\n")
        code = {at: line for at, line in enumerate(lines) if not line.lstrip().startswith("#")}
        quoting = "\n".join(line for line in code.values() if "'" in line)
        # A name that a line shows unquoted, such as an attribute's, need not be hidden in quotes.
        names = _WORD.findall(_STRING.sub("", quoting))
        words = self._words.union(names, *map(_endings, set(names)))
        for at, line in code.items():
            if "'" in line or hide_numbers:
                lines[at] = self._literals(line, words, hide_numbers)
        return "\n".join(lines)

    def is_public(self, content: str) -> bool:
        is_quoted = f"'{content}'" in self._source or f'"{content}"' in self._source
        return content in self._words or is_quoted

    def _literals(self, text: str, words: frozenset[str], hide_numbers: bool) -> str:
        def replacement(match: re.Match[str]) -> str:
            quote, content = match["quote"], match["content"]
            if quote is None:
                return HIDDEN
            if _CHECK_LABEL.fullmatch(content):
                return quote + self._literals(content, words, False) + quote
            is_own = quote == _OWN_QUOTE and "'" not in content and match[0][-1] == quote
            stays = is_own or content in words or self.is_public(content)
            return match[0] if stays else f"'{HIDDEN}'"

        return (_STRING_OR_NUMBER if hide_numbers else _STRING).sub(replacement, text)


def _endings(name: str) -> list[str]:
    """What may have gone into a generated name: `self_weight_1` shows `weight`."""
    forms = {name, re.sub(r"_\d+$", "", name)}
    starts = [(form, at) for form in forms for at, c in enumerate(f"_{form}") if c == "_"]
    return [lead + form[at:] for form, at in starts for lead in ("", "_")]


def are_truth_values(text: str) -> bool:
    return _TRUTH_VALUES.fullmatch(text) is not None
