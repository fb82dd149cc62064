"""Where a config's splits are: at its paths, or in a named data set."""

import msgspec

from trainctl.core.checksums import Progress
from trainctl.data.catalog.manifest import NamedSet, manifest
from trainctl.data.catalog.store import obtain
from trainctl.data.settings import PRESET_FORMATS, DataSettings, IdxFiles

_FEW_IMAGES = 5000  # up to here, unpacking the start of a file is quicker than verifying an unpacked copy


class Resolved(msgspec.Struct):
    """A config's data, with a named set's settings filled in. Files are fetched when first asked for."""

    settings: DataSettings
    named: NamedSet | None = None
    progress: Progress | None = None
    _places: dict[str, str | IdxFiles] = {}

    @property
    def class_names(self) -> list[str] | None:
        return self.named.class_names if self.named and self._published("train") else None

    def has_files(self, split: str) -> bool:
        return isinstance(getattr(self.settings, split), str | IdxFiles) or self._published(split) is not None

    def limit(self, split: str) -> int | None:
        return {"train": self.settings.limit, "test": self.settings.test_limit}.get(split)

    def checksum(self, split: str) -> str:
        """The published checksum of a split's images; empty for other data."""
        files = self._published(split)
        return self.named.files[files.images].sha256 if self.named and isinstance(files, IdxFiles) else ""

    def place(self, split: str) -> str | IdxFiles:
        if split not in self._places:
            files = self._published(split)
            if isinstance(files, IdxFiles):
                limit = self.limit(split)
                images = self._obtain(files.images, start_only=limit is not None and limit <= _FEW_IMAGES)
                self._places[split] = IdxFiles(images=images, labels=files.labels and self._obtain(files.labels))
            else:
                self._places[split] = self._obtain(files) if files else getattr(self.settings, split)
        return self._places[split]

    def _published(self, split: str) -> str | IdxFiles | None:
        overridden = getattr(self.settings, split) is not None or (split == "validation" and self.settings.folds)
        return None if self.named is None or overridden else self.named.splits.get(split)

    def _obtain(self, file: str, start_only: bool = False) -> str:
        assert self.named is not None
        return str(obtain(self.settings.source, self.named, file, self.progress, start_only))


def resolve(settings: DataSettings, progress: Progress | None = None) -> Resolved:
    if settings.source not in PRESET_FORMATS:
        return Resolved(settings)
    named = manifest()[settings.source]
    defaults = {key: value for key, value in named.settings.items() if getattr(settings, key) is None}
    if settings.folds:
        defaults.pop("validation", None)
    return Resolved(msgspec.structs.replace(settings, **defaults), named, progress)
