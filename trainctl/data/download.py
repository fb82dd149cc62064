"""Fetches one file from the first mirror that has it. Nothing unverified ever gets the file's name."""

import http.client
import logging
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import filelock

from trainctl.core.errors import TrainctlError
from trainctl.data.catalog import Progress

TIMEOUT_SECONDS = 20.0  # to connect, and for each read
SLOWEST_BYTES_PER_SECOND = 2000  # on average, once the first time-out has passed
_SPARE_BYTES = 2**16  # packing can enlarge a file slightly
_REDIRECTS = (301, 302, 303, 307, 308)
log = logging.getLogger("trainctl")


class _MirrorError(Exception):
    """Why one mirror was no use."""


class _WebRedirectsOnly(urllib.request.HTTPRedirectHandler):
    """urllib would also follow a redirect to FTP, and would read a redirect's body to its end."""

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        fp.close()
        if not newurl.lower().startswith(("http://", "https://")):
            raise _MirrorError("it redirects to an address that is not HTTP")
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def download(
    urls: Sequence[str],
    target: Path,
    size: int,
    is_sound: Callable[[Path], bool],
    progress: Progress | None,
    companions: Sequence[str],
) -> None:
    """`size` is that of the unpacked content, which caps the download. `companions` are the other missing files."""
    partial = target.with_name(f".{target.name}.part")
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"))
    causes = []
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _acquire(lock, target):
            if target.exists() and is_sound(target):  # another process fetched it meanwhile
                return
            for url in urls:
                try:
                    _fetch(url, partial, size + _SPARE_BYTES, target.name, progress)
                    if not is_sound(partial):
                        raise _MirrorError(_why_unsound(partial))
                    partial.replace(target)
                    return
                except _MirrorError as error:
                    causes.append(f"  {url}: {error}")
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise TrainctlError(
            f"{target} is missing or damaged, and cannot be written: {error.strerror or error}. "
            f"Set TRAINCTL_DATA_DIR to a folder that you can write to, or put the file there by hand, from {urls[0]}"
        ) from None
    raise TrainctlError(
        "\n".join([f"Could not download {target.name}:", *causes])
        + f"\nPut the file in {target.parent} by hand, or set TRAINCTL_MIRROR or TRAINCTL_DATA_DIR."
        + f" The data set also has {', '.join(companions)}." * bool(companions)
    )


def _acquire(lock: filelock.BaseFileLock, target: Path) -> AbstractContextManager[object]:
    try:
        return lock.acquire(timeout=1)
    except filelock.Timeout:
        log.info("Waiting for another process to download %s.", target.name)
        return lock.acquire()


def _fetch(url: str, partial: Path, most: int, name: str, progress: Progress | None) -> None:
    """Raises _MirrorError for the mirror's faults, and OSError for the disk's."""
    began, done = time.monotonic(), 0
    opener = urllib.request.build_opener(_WebRedirectsOnly)
    opener.addheaders = [("User-Agent", "trainctl")]
    with _from_mirror(lambda: opener.open(url, timeout=TIMEOUT_SECONDS)) as response, partial.open("wb") as file:
        length = response.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() and len(length) < 20 else None
        while block := _from_mirror(lambda: response.read1(2**16)):
            done += len(block)
            if max(done, total or 0) > most:
                raise _MirrorError(f"it is larger than the published file can be ({most:,} bytes)")
            if time.monotonic() - began > TIMEOUT_SECONDS + done / SLOWEST_BYTES_PER_SECOND:
                raise _MirrorError("timed out: it sends too slowly")
            file.write(block)
            if progress:
                progress(name, done, total)
        if total is not None and done < total:
            raise _MirrorError(f"the download broke off after {done:,} of {total:,} bytes")
        file.flush()
        os.fsync(file.fileno())


def _from_mirror(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except urllib.error.HTTPError as error:
        error.close()
        reason = http.client.responses.get(error.code, "")
        if error.code in _REDIRECTS:  # urllib reports a redirect as an error only when it will not follow it
            looping = str(error.reason).startswith(_WebRedirectsOnly.inf_msg)
            reason = "(too many redirects)" if looping else "(a redirect with no HTTP address)"
        raise _MirrorError(f"HTTP {error.code} {reason}") from None
    except urllib.error.URLError as error:
        raise _MirrorError(error.reason) from None
    except http.client.IncompleteRead:
        raise _MirrorError("the download broke off") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _MirrorError(ascii(str(error)[:200])[1:-1] or type(error).__name__) from None


def _why_unsound(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(512).lstrip().lower()
    if start.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "it sent a web page, perhaps a login or an error, instead of the file"
    return "the content does not have the published checksum"
