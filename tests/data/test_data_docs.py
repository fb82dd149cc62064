"""docs/data.md and docs/config.md keep up with the code."""

import re
from pathlib import Path

import pytest

from trainctl.config import Config
from trainctl.data.catalog.manifest import manifest
from trainctl.data.settings import DataSettings
from trainctl.training.settings import ParamRule, TrainSettings

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "settings"), [("data", DataSettings), ("config", Config), ("config", TrainSettings), ("config", ParamRule)]
)
def test_every_key_is_described(page, settings):
    described = re.findall(r"`(\w+)[`:]", (DOCS / f"{page}.md").read_text(encoding="utf-8"))
    assert set(settings.__struct_fields__) <= set(described)


def test_every_named_set_is_credited():
    page = (DOCS / "data.md").read_text(encoding="utf-8")
    for name, named in manifest().items():
        assert f"| `{name}` |" in page
        assert f"| {named.credit} | {named.licence} |" in page
