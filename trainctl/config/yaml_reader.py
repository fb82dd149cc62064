"""YAML to a tree, built from the parser's events: no type is guessed, nothing is constructed, and size is bounded.

`yaml.compose` can be given no bounds, crashes on deep nesting with older libyaml, and refuses a redefined anchor.
"""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from trainctl.config.tree import MAX_DEPTH, Items, LocatedError, Section
from trainctl.core.settings.scalars import Scalar
from trainctl.core.text import USUAL_ENCODINGS, encoding_of
from trainctl.core.wording import quoted

MAX_FILE_BYTES = 4 * 2**20
MAX_VALUES = 200_000  # with aliases expanded
CHARACTERS_PER_VALUE = 100  # long text counts as several values, or aliases could repeat it without bound
TOO_DEEP = f"the config is nested more than {MAX_DEPTH} deep."
PLAIN_TAGS = {"!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq"))}
_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# No-break spaces, which come with text copied from a web page, where YAML needs real ones.
_LOOKALIKE_SPACES = re.compile(r"^[ \xa0]+|(?<=[-:,{\[])[ \xa0]+|(?<![ \xa0])[ \xa0]+(?=#|$)", re.MULTILINE)


def read_file(path: str) -> Any:
    """The file's tree. Raises OSError if it cannot be read."""
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise LocatedError(path, f"is larger than {MAX_FILE_BYTES // 2**20} MiB, the limit for a config.")
    text = re.sub(r"\r\n?", "\n", _decode(content, path)).rstrip("\x1a")
    if "\xa0" in text:
        text = _LOOKALIKE_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    text = re.sub(r"(?m)^[ \t]+(?=#|$)", "", text)  # YAML refuses tabs even on lines that say nothing
    return read_text(text, lambda line: f"{path}:{line}", os.path.realpath(os.path.dirname(path)))


def read_text(text: str, place: Callable[[int], str], folder: str) -> Any:
    """`place` names a line, counted from 1. Paths are relative to `folder`."""
    if found := _UNPRINTABLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise LocatedError(place(line), f"contains the control character {quoted(found[0])}. Is this a YAML file?")
    try:
        return _Builder(yaml.parse(text, _Parser), place, folder).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.split("\n"), place) from None


def _decode(content: bytes, path: str) -> str:
    # YAML's own rule for UTF-16 with no byte-order mark: the first character is ASCII.
    wide = {0: ["utf-16-be"], 1: ["utf-16-le"]}.get(content.find(b"\0"))
    with contextlib.suppress(UnicodeError):
        text = content.decode(encoding := encoding_of(content, wide or USUAL_ENCODINGS))
        if encoding != "cp1252":
            return text.lstrip("\ufeff")
        if not _UNPRINTABLE.search(text):
            logging.getLogger("trainctl").info("%s is not UTF-8: read as Windows-1252.", path)
            return text
    raise LocatedError(path, "is not a text file. A config is YAML, saved as UTF-8.")


class _Builder:
    def __init__(self, events: Iterator[Any], place: Callable[[int], str], folder: str) -> None:
        self.events, self.place, self.folder = events, place, folder
        self.anchors: dict[str, tuple[Any, int]] = {}  # the node, and how many values it holds
        self.values = 0

    def document(self) -> Any:
        tree = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self.node(next(self.events), 0)
                if isinstance(node, Scalar) and node.is_empty:
                    continue
                if tree is not None:
                    raise LocatedError(self.where(event), "a second YAML document starts here. Remove the ---.")
                tree = node
        return tree

    def where(self, event: Any) -> str:
        return self.place(event.start_mark.line + 1)

    def count(self, values: int, event: Any) -> None:
        self.values += values
        if self.values > MAX_VALUES:
            raise LocatedError(self.where(event), f"the config has over {MAX_VALUES:,} values, with aliases expanded.")

    def node(self, event: Any, depth: int) -> Any:
        """An alias gives the anchor's own node, so whoever changes a tree must copy the nodes on the way."""
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                problem = f"*{event.anchor!s:.80} names an undefined anchor. Put text that starts with * in quotes."
                raise LocatedError(self.where(event), problem)
            node, values = self.anchors[event.anchor]
            self.count(values, event)
            return node
        if depth > MAX_DEPTH:
            raise LocatedError(self.where(event), TOO_DEEP)
        if event.tag is not None and event.tag not in PLAIN_TAGS:
            raise LocatedError(
                self.where(event), f"the tag {quoted(event.tag)} is not supported: a config is only data."
            )
        before = self.values
        self.count(1 + len(getattr(event, "value", "")) // CHARACTERS_PER_VALUE, event)
        if isinstance(event, yaml.ScalarEvent):
            node = Scalar(event.value, bool(event.style) or (event.tag or "").endswith("str"), self.folder)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Items()
            while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
                node.add(self.node(item, depth + 1), self.where(item))
        else:
            node = self.section(depth)
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - before
        return node

    def section(self, depth: int) -> Section:
        section = Section()
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            name, place = self.node(event, depth + 1), self.where(event)
            if not isinstance(name, Scalar):
                raise LocatedError(place, "a key must be a name, not a list or a mapping. Check the brackets.")
            if name.text in section:
                problem = (
                    f"the key {quoted(name.text)} is repeated; it is also at {section.places[name.text]}. Keep one."
                )
                raise LocatedError(place, problem)
            section.put(name.text, self.node(next(self.events), depth + 1), place)
        if "<<" in section:  # YAML's merge key: the mapping's own keys win, and then the earlier sources'
            merged, place = section.pop("<<"), section.places.pop("<<")
            for source in merged if isinstance(merged, Items) else [merged]:
                if not isinstance(source, Section):
                    raise LocatedError(place, "<< takes a mapping, or a list of mappings.")
                for key, value in source.items():
                    if key not in section:
                        section.put(key, value, source.places[key])
        return section


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str], place: Callable[[int], str]) -> LocatedError:
    problem, context = error.problem or "", error.context or ""
    # An unclosed bracket or quote, or a key with no colon, is noticed later than where it is.
    opened = any(words in context for words in ("flow mapping", "flow sequence", "quoted scalar", "simple key"))
    mark = (opened and error.context_mark) or error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    line = lines[number]
    if "nesting depth" in problem:  # a newer libyaml looks ahead, and meets its own limit before we meet ours
        return LocatedError(place(number + 1), TOO_DEEP)
    if re.match(r" *\t", line) or "tab character" in problem:
        advice = "Indent with spaces, not tabs."
    elif line.startswith("```"):
        advice = "Remove the Markdown fences around the config."
    elif "alias" in context:
        advice = 'Put text that starts with * in quotes, as in "*.bias".'
    elif "escape" in problem or "hex" in problem:
        advice = "Inside double quotes a backslash starts an escape: use single quotes, or forward slashes."
    elif "quoted scalar" in context:
        advice = "Close the quote."
    elif "flow" in context:
        advice = "Check the commas and the closing bracket, and put text that contains any of ,:?[]{} in quotes."
    elif "simple key" in context:
        advice = "Write key: value, with a space after the colon."
    elif "any token" in problem:
        advice = "Put text that starts with a character such as @, % or ` in quotes."
    else:
        advice = "Check the indentation here and just above, and that each key has a colon and a space after it."
    return LocatedError(place(number + 1), f"not valid YAML ({problem}) in {quoted(line.strip())}. {advice}")
