"""Images, in a folder for each class. Their column holds paths."""

import functools
import os
from collections.abc import Iterator, Sequence

from trainctl.core.errors import DataError
from trainctl.core.settings.paths import readable
from trainctl.core.system import forward_slashes
from trainctl.core.wording import counted, listed
from trainctl.data import limits
from trainctl.data.batch import Batch, Origin, Strings
from trainctl.data.files import check_exists
from trainctl.data.sources.base import ARRAY, LABELS, Source
from trainctl.data.sources.folders import entries, is_image, list_files, split_of, subfolders


class ImageFolder(Source):
    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        request, (files, labels) = self.request, self.listing
        step = limits.examples_per_block(request.values_per_example) if request.streams else len(files)
        for start in range(0, len(files), step):
            block = files[start : start + step]
            origin = Origin.of_examples(self.path, len(block), start, list(map(readable, block)))
            yield Batch({ARRAY: block[: request.rows], LABELS: Strings.of(labels[start : start + step])}, origin)

    @functools.cached_property
    def listing(self) -> tuple[list[str], list[str]]:
        """The images, and their classes unless none are needed."""
        check_exists(path := self.path)
        is_flat = self.request.new_file or (os.path.isdir(path) and not subfolders(path))
        if self.request.labels or not is_flat:
            return self._by_class()
        if not os.path.isdir(path):
            return [path], []
        files = sorted(list_files(path), key=lambda file: forward_slashes(os.path.relpath(file, path)).partition("/"))
        self._tell_skipped([file for file in files if not is_image(file)])
        return list(filter(is_image, files)), []

    def _by_class(self) -> tuple[list[str], list[str]]:
        path = self.path
        if not os.path.isdir(path):
            raise DataError(f"{path} is a file. Give a folder with one subfolder per class.")
        folders = subfolders(path)
        splits = list(map(split_of, folders))
        if splits.count("train") == 1 and None not in splits:  # a class may be called train, beside bus
            training = folders[splits.index("train")]
            raise DataError(f"The folders in {path} are splits, not classes. Give each its own path, as in {training}.")
        found = {folder: list_files(folder, self.request.follows("linked folders")) for folder in folders}
        images = {folder: list(filter(is_image, files)) for folder, files in found.items()}
        if not any(images.values()):
            raise DataError(f"{path} has no images in folders. Make a folder for each class, as in {path}/cat/1.png.")
        others = [entry for entry in entries(path) if entry not in found]
        self._tell_skipped(others + [file for files in found.values() for file in files if not is_image(file)])
        if empty := [os.path.basename(folder) for folder, files in images.items() if not files]:
            self.tell(f"{path}: no images in {listed(empty)}, so there is no such class.")
        labels = [
            label for folder, files in images.items() for label in [readable(os.path.basename(folder))] * len(files)
        ]
        return [file for files in images.values() for file in files], labels

    def _tell_skipped(self, files: list[str]) -> None:
        if files:
            found = counted(len(files), "file")
            self.tell(f"{self.path}: skipped {found}, not images or not in a class's folder, such as {files[0]}.")


SOURCE = ImageFolder
