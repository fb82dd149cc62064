"""Starter configs: the examples that ship with trainctl, and the files that go beside a copy of one."""

import json
import os
from pathlib import Path

from trainctl.config.json_schema import config_schema
from trainctl.core.errors import UsageError
from trainctl.core.extras import shipped_folder
from trainctl.core.files import change_together, clear_up, replace_file
from trainctl.core.settings.suggestions import suggest
from trainctl.core.wording import quoted

SCHEMA_FILE = "trainctl.schema.json"


def template_titles() -> dict[str, str]:
    """Each template's name and first comment line."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(shipped_folder("configs").glob("*.yaml"))
    }


def read_template(name: str) -> str:
    names, stem = list(template_titles()), Path(name).name.removesuffix(".yaml")
    if stem not in names:
        advice = f"To write a config for that file, use --data {name}." if Path(name).exists() else suggest(stem, names)
        raise UsageError(f"There is no template {quoted(name)}. {advice} The templates are {', '.join(names)}.")
    return (shipped_folder("configs") / f"{stem}.yaml").read_text(encoding="utf-8")


def schema_text() -> str:
    return json.dumps(config_schema(), indent=1) + "\n"


def refuse_existing(path: Path) -> None:
    clear_up(path.parent)
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists, and init never overwrites. Move it, or name another file with --out.")


def write_starter(text: str, path: Path) -> list[Path]:
    """Write a config, its schema, and any shipped weights that it names. Returns the files that were new."""
    refuse_existing(path)
    companions = {SCHEMA_FILE: schema_text().encode()}
    for weights in shipped_folder("configs").glob("*.safetensors"):
        if weights.name in text:
            companions[weights.name] = weights.read_bytes()
    files = {path.parent / name: content for name, content in companions.items()}
    files = {other: content for other, content in files.items() if other != path and not os.path.lexists(other)}
    config = f"# yaml-language-server: $schema=./{SCHEMA_FILE}\n{text}".encode(errors="backslashreplace")
    with change_together(path.parent) as change:
        for other, content in (files | {path: config}).items():
            replace_file(other, content, change.write)
        refuse_existing(path)
    return [path, *files]
