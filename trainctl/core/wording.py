"""Pieces of messages about data."""

from collections.abc import Iterable, Sequence


def quoted(text: str) -> str:
    """Users' text, shortened, with control characters escaped."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(texts: Iterable[str], most: int = 12) -> str:
    texts = list(texts)
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quoted, texts[:most])) + more


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def suggestion(text: str, choices: Sequence[str]) -> str:
    """A sentence that offers the nearest choice, with a space before it; empty if none is near."""
    import difflib

    by_case = {choice[:100].casefold(): choice for choice in choices[:2000]}
    near = difflib.get_close_matches(text[:100].casefold(), by_case, 1)
    return f" Did you mean {quoted(by_case[near[0]])}?" if near else ""
