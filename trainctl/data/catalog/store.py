"""Where named data sets live on disk. A file's checksum is verified each time it is used."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

from trainctl.core.checksums import Progress, Published
from trainctl.core.errors import TrainctlError
from trainctl.core.extras import shipped_folder
from trainctl.core.files import write_atomically
from trainctl.core.machine import user_folder
from trainctl.data.catalog.manifest import NamedSet

_WORTH_KEEPING_UNPACKED = 2**20
log = logging.getLogger("trainctl")


def obtain(name: str, named: NamedSet, file: str, progress: Progress | None, start_only: bool = False) -> Path:
    """The path of a sound copy of `file`, downloaded if need be. With `start_only`, little of it will be read."""
    published = named.files[file]
    if (root := _root(named)) is None:
        raise TrainctlError(f"There is no home folder to keep {name} in. Set TRAINCTL_DATA_DIR.")
    folder = root / name
    if found := _find_sound(folder, file, published, start_only):
        return found
    if not named.mirrors:
        raise TrainctlError(f"{folder / file} is missing or damaged. Install trainctl again.")
    if os.path.exists(folder / file):
        log.warning("%s is damaged: it does not have the published checksum. Downloading it again.", folder / file)

    from trainctl.core.download import NoMirrorError, download

    override = os.environ.get("TRAINCTL_MIRROR")
    mirrors = [f"{override.rstrip('/')}/{name}/"] if override else named.mirrors
    urls = [mirror + file for mirror in mirrors]
    others = [other for other in named.files if other != file and not os.path.exists(folder / other)]
    try:
        download(urls, folder / file, published, progress)
    except NoMirrorError as error:
        rest = f" The data set also has {', '.join(others)}." if others else ""
        advice = f"Put the file in {folder} by hand, or set TRAINCTL_MIRROR or TRAINCTL_DATA_DIR.{rest}"
        raise TrainctlError(f"{error}\n{advice}") from None
    except TrainctlError as error:
        advice = f"Set TRAINCTL_DATA_DIR to a folder that you can write to, or get {file} by hand, from {urls[0]}"
        raise TrainctlError(f"{error} {advice}") from None
    if len(others) == len(named.files) - 1:  # with the set's first file
        log.info("%s: %s. Licence: %s.", name, named.credit, named.licence)
    return folder / file


def is_downloaded(name: str, named: NamedSet) -> bool:
    return (root := _root(named)) is not None and any((root / name / file).exists() for file in named.files)


def _root(named: NamedSet) -> Path | None:
    return user_folder("TRAINCTL_DATA_DIR", "data") if named.mirrors else shipped_folder("datasets")


def _find_sound(folder: Path, file: str, published: Published, start_only: bool) -> Path | None:
    packed, cache = folder / file, user_folder("TRAINCTL_CACHE_DIR")
    if cache and file.endswith(".gz") and published.size > _WORTH_KEEPING_UNPACKED and os.path.isfile(packed):
        with contextlib.suppress(OSError, TrainctlError):  # with no cache to write to, it is unpacked each time
            return _through_unpacked_copy(packed, published, cache, start_only)
    # Browsers unpack what they download, so the name without .gz will do too.
    return next(filter(published.matches, (packed, folder / file.removesuffix(".gz"))), None)


def _through_unpacked_copy(packed: Path, published: Published, cache: Path, start_only: bool) -> Path:
    """Hashing is several times quicker than unpacking, so a copy is kept unpacked.

    It is named after both checksums, so that its presence also shows that these packed bytes were found sound.
    """
    with packed.open("rb") as file:
        packed_digest = hashlib.file_digest(file, "sha256").hexdigest()
    copy = cache / "unpacked" / f"{published.sha256[:24]}-{packed_digest[:24]}"
    if copy.exists() and start_only:
        return packed
    if not published.matches(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(copy, sync=False) as target:
            if not published.matches(packed, copy_to=target):
                raise TrainctlError(f"{packed} is damaged.")
    return copy
