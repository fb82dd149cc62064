"""Scalars as they were written. YAML 1.1 would guess their types; here the setting that receives one decides."""

import re
from dataclasses import dataclass

NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True, slots=True)
class Scalar:
    text: str
    quoted: bool = False
    folder: str = ""  # what a path here is relative to

    @property
    def is_empty(self) -> bool:
        return not self.text and not self.quoted

    @property
    def is_null(self) -> bool:
        return self.text in NULLS and not self.quoted


def parse_number(text: str) -> int | float | None:
    """Always decimal, so `010` is ten and `1e-3` is a number. None for anything else."""
    text = text.strip().replace("−", "-")
    if len(text) > 100 or not NUMBER.fullmatch(text):
        return None
    return float(text) if any(mark in text for mark in ".eE") else int(text)
