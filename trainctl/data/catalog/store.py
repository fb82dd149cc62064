"""Where named data sets live on disk. A file's checksum is verified each time it is used."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path
from typing import BinaryIO

from trainctl.core.errors import DataError, TrainctlError
from trainctl.core.extras import shipped_folder
from trainctl.core.machine import user_folder
from trainctl.core.system import once_closed
from trainctl.data.catalog import Progress
from trainctl.data.catalog.manifest import NamedSet, Published
from trainctl.data.files import BLOCK_BYTES, open_bytes

_WORTH_KEEPING_UNPACKED = 2**20
log = logging.getLogger("trainctl")


def obtain(name: str, named: NamedSet, file: str, progress: Progress | None, start_only: bool = False) -> Path:
    """The path of a sound copy of `file`, downloaded if need be. With `start_only`, little of it will be read."""
    published = named.files[file]
    root = user_folder("TRAINCTL_DATA_DIR", "data") if named.mirrors else shipped_folder("datasets")
    if root is None:
        raise TrainctlError(f"There is no home folder to keep {name} in. Set TRAINCTL_DATA_DIR.")
    folder = root / name
    if found := _find_sound(folder, file, published, start_only):
        return found
    if not named.mirrors:
        raise TrainctlError(f"{folder / file} is missing or damaged. Install trainctl again.")
    if os.path.exists(folder / file):
        log.warning("%s is damaged: it does not have the published checksum. Downloading it again.", folder / file)

    from trainctl.data.catalog.download import download

    override = os.environ.get("TRAINCTL_MIRROR")
    mirrors = [f"{override.rstrip('/')}/{name}/"] if override else named.mirrors
    urls = [mirror + file for mirror in mirrors]
    others = [other for other in named.files if other != file and not os.path.exists(folder / other)]
    download(urls, folder / file, published.size, lambda path: has_content(path, published), progress, others)
    if len(others) == len(named.files) - 1:  # with the set's first file
        log.info("%s: %s. Licence: %s.", name, named.credit, named.licence)
    return folder / file


def has_content(path: Path, published: Published, copy_to: BinaryIO | None = None) -> bool:
    digest, size = hashlib.sha256(), 0
    try:
        with open_bytes(str(path)) as file:
            while size <= published.size and (block := file.read(BLOCK_BYTES // 4)):
                digest.update(block)
                size += len(block)
                if copy_to:
                    copy_to.write(block)
    except DataError:
        return False
    return digest.hexdigest() == published.sha256


def _find_sound(folder: Path, file: str, published: Published, start_only: bool) -> Path | None:
    packed = folder / file
    if file.endswith(".gz") and published.size > _WORTH_KEEPING_UNPACKED and os.path.isfile(packed):
        with contextlib.suppress(OSError):  # with no cache to write to, the file is unpacked each time
            if found := _through_unpacked_copy(packed, published, start_only):
                return found
    # Browsers unpack what they download, so the name without .gz will do too.
    places = dict.fromkeys([packed, folder / file.removesuffix(".gz")])
    return next((path for path in places if os.path.isfile(path) and has_content(path, published)), None)


def _through_unpacked_copy(packed: Path, published: Published, start_only: bool) -> Path | None:
    """Hashing is several times quicker than unpacking, so a copy is kept unpacked.

    It is named after both checksums, so that its presence also shows that these packed bytes were found sound.
    """
    if (cache := user_folder("TRAINCTL_CACHE_DIR")) is None:
        return None
    with packed.open("rb") as file:
        packed_digest = hashlib.file_digest(file, "sha256").hexdigest()
    copy = cache / "unpacked" / f"{published.sha256[:24]}-{packed_digest[:24]}"
    if copy.exists() and start_only:
        return packed
    if copy.exists() and has_content(copy, published):
        return copy
    copy.parent.mkdir(parents=True, exist_ok=True)
    partial = copy.with_suffix(f".{os.urandom(6).hex()}.part")
    try:
        with partial.open("wb") as target:
            if not has_content(packed, published, target):
                return None
        once_closed(lambda: partial.replace(copy))
    finally:
        partial.unlink(missing_ok=True)
    return copy
