"""Fetches one file from the first mirror that has it. Nothing unverified ever gets the file's name."""

import contextlib
import http.client
import logging
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import urllib3

from trainctl.core.checksums import Progress, Published
from trainctl.core.errors import TrainctlError
from trainctl.core.files import set_aside, write_atomically, writing

TIMEOUT_SECONDS = 20.0  # to connect, and for each read
SLOWEST_BYTES_PER_SECOND = 2000  # on average, once the first time-out has passed
RETRIES, BACKOFF_SECONDS, LONGEST_WAIT_SECONDS = 4, 1.0, 120
_SPARE_BYTES = 2**16  # packing can enlarge a file slightly
_CERTIFICATE_ADVICE = (
    "Behind a company's proxy, set SSL_CERT_FILE to a file with its certificate. With python.org's Python on macOS, "
    "run Install Certificates.command. Otherwise, check this computer's clock"
)
log = logging.getLogger("trainctl")


class NoMirrorError(TrainctlError):
    """Every mirror failed, each for the reason given."""


class _MirrorError(Exception):
    """Why one mirror was no use."""


class _Retry(urllib3.Retry):
    def sleep(self, response: Any = None) -> None:
        """Says why nothing happens, and gives up a mirror that asks for too long a wait."""
        asked = self.get_retry_after(response) if response else None
        if (seconds := asked or BACKOFF_SECONDS * 2 ** (len(self.history) - 1)) > LONGEST_WAIT_SECONDS:
            raise _MirrorError(f"HTTP {response.status}, and the server asks for a wait of {seconds:,.0f} s")
        log.info("The server answers HTTP %s. Trying again in %.0f s.", self.history[-1].status, seconds)
        time.sleep(seconds)


def download(urls: Sequence[str], target: Path, published: Published, progress: Progress | None) -> None:
    """One process downloads, and any others wait for it. An unsound file at `target` is set aside."""
    lock, causes = filelock.FileLock(target.with_name(f".{target.name}.lock")), []
    with writing(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = lock.acquire(timeout=1)
        except filelock.Timeout:
            log.info("Waiting for another process to download %s.", target.name)
            held = lock.acquire()
    with held:
        if published.matches(target):  # another process fetched it meanwhile
            return
        for url in urls:
            try:
                with write_atomically(target, make_way=set_aside) as file:
                    _fetch(url, file, published.size + _SPARE_BYTES, target.name, progress)
                    if not published.matches(Path(file.name)):
                        raise _MirrorError(_why_unsound(Path(file.name)))
                return
            except _MirrorError as error:
                causes.append(f"  {url}: {error}")
    raise NoMirrorError("\n".join([f"Could not download {target.name}:", *causes]))


def _fetch(url: str, file: BinaryIO, most: int, name: str, progress: Progress | None) -> None:
    """Raises _MirrorError for the mirror's faults, and OSError for the disk's."""
    with _mirrors_faults():
        response = urllib.request.urlopen(url) if url.startswith("file:") else _request(url)
    with response:
        began, length = time.monotonic(), response.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() and len(length) < 20 else None
        while True:
            with _mirrors_faults():
                if not (block := response.read1(2**16)):
                    break
            file.write(block)
            if max(file.tell(), total or 0) > most:
                raise _MirrorError(f"the download is larger than expected (over {most:,} bytes)")
            if time.monotonic() - began > TIMEOUT_SECONDS + file.tell() / SLOWEST_BYTES_PER_SECOND:
                raise _MirrorError("timed out: the server is too slow")
            if progress:
                progress(name, file.tell(), total)
    file.flush()


def _request(url: str) -> Any:
    address, pool = urllib3.util.parse_url(url), urllib3.PoolManager()
    if address.scheme not in ("http", "https"):
        raise _MirrorError("it is not an HTTP address")
    if (proxy := urllib.request.getproxies().get(address.scheme)) and not urllib.request.proxy_bypass(
        address.host or ""
    ):
        through = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=through.auth and urllib.parse.unquote(through.auth))
        pool = urllib3.ProxyManager(through.url, proxy_headers=login)
    busy = [429, *range(500, 600)]
    retry = _Retry(None, False, False, 10, RETRIES, 0, status_forcelist=busy, raise_on_status=False)
    options = {"retries": retry, "timeout": TIMEOUT_SECONDS, "preload_content": False, "decode_content": False}
    response = pool.request("GET", url, headers={"User-Agent": "trainctl"}, **options)  # type: ignore[arg-type]
    if response.status != 200:
        response.close()
        raise _MirrorError(f"HTTP {response.status} {http.client.responses.get(response.status, '')}")
    return response


@contextlib.contextmanager
def _mirrors_faults() -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, OSError, ValueError, OverflowError) as error:
        cause = ascii(str(getattr(error, "reason", None) or error)[:300])[1:-1]
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            cause = f"its certificate cannot be verified ({cause}). {_CERTIFICATE_ADVICE}"
        raise _MirrorError("the download was interrupted" if "IncompleteRead" in cause else cause) from None


def _why_unsound(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(512).lstrip().lower()
    if start.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "the server sent a web page, perhaps a login or an error, instead of the file"
    return "the content does not have the published checksum"
