"""Pieces of messages."""

import itertools
from collections.abc import Iterable, Mapping, Sequence


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."


def quoted(value: object) -> str:
    """Users' text or any other value, shortened, with control characters escaped."""
    return repr(_shortened(value)) if isinstance(value, str) else _shortened(repr(value))


def listed(texts: Iterable[str], most: int = 12, *, quotes: bool = True) -> str:
    texts = list(texts)
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quoted, texts[:most]) if quotes else texts[:most]) + more


def either(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"


def noun_for(count: int, noun: str, plural: str = "") -> str:
    return noun if count == 1 else plural or noun + "s"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun_for(count, noun, plural)}"


def suggestion(text: str, choices: Iterable[str], *, likeness: float = 0.6, meanings: Mapping[str, str] = {}) -> str:
    """A sentence that offers the nearest choice, with a space before it; empty if none is near.

    A choice that is only another word for something has that under `meanings`.
    """
    import difflib

    by_case = {choice[:100].casefold(): meanings.get(choice, choice) for choice in itertools.islice(choices, 2000)}
    near = difflib.get_close_matches(text[:100].casefold(), by_case, 1, likeness)
    return f" Did you mean {quoted(by_case[near[0]])}?" if near else ""
