"""Named data sets, against a server on the loopback interface."""

import email.utils
import gzip
import hashlib
import os
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from trainctl.core import download
from trainctl.core.checksums import Published
from trainctl.core.errors import TrainctlError
from trainctl.data.catalog.manifest import NamedSet, manifest
from trainctl.data.catalog.sources import resolve
from trainctl.data.catalog.store import obtain
from trainctl.data.settings import PRESET_FORMATS, DataSettings, IdxFiles

CONTENT = bytes(range(256)) * 5000
PACKED = gzip.compress(CONTENT)
TARGET = Path("data/toy/file.gz")


class Mirror(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_GET(self):
        self.server.asked.append(self.path)
        kind = self.path.split("/")[1]
        moves = {"loop": self.path, "ftp": f"ftp://127.0.0.1:{self.server.server_port}/"}
        bodies = {"page": b"<!DOCTYPE html><p>Log in", "other": gzip.compress(b"other"), "plain": CONTENT}
        body = bodies.get(kind, PACKED)
        if kind == "silent":
            self.server.closing.wait(5)
            return
        if kind == "busy" and self.server.answers:
            status, wait = self.server.answers.pop(0)
            self.send_response(status)
            if wait:
                self.send_header("Retry-After", wait)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        if kind.isdecimal():
            moves[kind] = "/good/file.gz"
        statuses = {"missing": 404, "nowhere": 302}
        self.send_response(int(kind) if kind.isdecimal() else statuses.get(kind, 302 if kind in moves else 200))
        if kind in moves:
            self.send_header("Location", moves[kind])
        if kind not in ("endless", "slow", "cut"):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        try:
            while kind == "endless" or (kind == "slow" and not self.server.closing.wait(0.02)):
                self.wfile.write(b"x" * (1 if kind == "slow" else 2**16))
            self.wfile.write(body[: len(body) // 2] if kind in ("half", "cut") else body)
        except ConnectionError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("TRAINCTL_DATA_DIR", "data")
    monkeypatch.setenv("TRAINCTL_CACHE_DIR", "cache")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("TRAINCTL_MIRROR")
    monkeypatch.setattr(download, "BACKOFF_SECONDS", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as running:
        running.asked, running.closing = [], threading.Event()
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.closing.set()
        running.shutdown()


def fetch(server, *kinds, progress=None, scheme="http"):
    mirrors = [f"{scheme}://127.0.0.1:{server.server_port}/{kind}/" for kind in kinds]
    files = {"file.gz": Published(len(CONTENT), hashlib.sha256(CONTENT).hexdigest())}
    content = obtain("toy", NamedSet("us", "CC0", mirrors, {}, files), "file.gz", progress).read_bytes()
    return content if content == CONTENT else gzip.decompress(content)


@pytest.mark.parametrize(
    "kinds", [("good",), ("301",), ("302",), ("303",), ("307",), ("308",), ("plain",), ("503", "page", "half", "good")]
)
def test_a_file_is_downloaded_once(server, kinds):
    heard = []
    assert fetch(server, *kinds, progress=lambda *news: heard.append(news)) == CONTENT
    assert heard[-1] == ("file.gz", TARGET.stat().st_size, TARGET.stat().st_size)
    server.asked.clear()
    assert fetch(server, *kinds) == CONTENT
    assert not server.asked


def test_every_mirrors_fault_is_given_and_nothing_is_kept(server, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    causes = {
        "missing": "HTTP 404",
        "page": "a web page",
        "half": "was interrupted",
        "cut": "checksum",
        "other": "checksum",
        "endless": "larger than",
        "silent": "timed out",
        "slow": "too slow",
        "loop": "too many redirects",
        "ftp": "scheme ftp",
        "nowhere": "HTTP 302 Found",
        "304": "HTTP 304 Not Modified",
        "429": "HTTP 429 Too Many Requests",
    }
    with pytest.raises(TrainctlError) as caught:
        fetch(server, *causes)
    _, *lines, advice = str(caught.value).splitlines()
    for line, (kind, cause) in zip(lines, causes.items(), strict=True):
        assert f"/{kind}/" in line
        assert cause in line
    assert str(TARGET.parent) in advice
    assert caught.value.exit_code == 1
    assert [path.name for path in TARGET.parent.iterdir() if path.suffix != ".lock"] == []


def test_a_busy_mirror_is_asked_again_after_the_wait_that_it_names(server, monkeypatch):
    monkeypatch.setattr(download, "BACKOFF_SECONDS", 1)
    monkeypatch.setattr(download.time, "sleep", (waits := []).append)
    server.answers = [(500, None), (502, None), (429, "7"), (503, email.utils.formatdate(time.time() + 100))]
    assert fetch(server, "busy") == CONTENT
    assert waits == [1, 2, 7, pytest.approx(80, abs=20)]


@pytest.mark.parametrize(
    ("answers", "requests", "cause"),
    [([(503, None)] * 9, 5, "HTTP 503"), ([(429, "3600")], 1, "a wait of 3,600 s"), ([(403, "1")], 1, "HTTP 403")],
)
def test_retries_end(server, answers, requests, cause):
    server.answers = list(answers)
    with pytest.raises(TrainctlError, match=cause):
        fetch(server, "busy")
    assert len(server.asked) == requests


def test_the_advice_on_a_certificate_works(server, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with pytest.raises(TrainctlError, match=r"certificate cannot be verified.*set SSL_CERT_FILE"):
        fetch(server, "good", scheme="https")
    authority.cert_pem.write_to_path("company.pem")
    monkeypatch.setenv("SSL_CERT_FILE", "company.pem")
    assert fetch(server, "good", scheme="https") == CONTENT


def test_a_proxy_and_a_mirror_on_disk(server, monkeypatch):
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{server.server_port}")
    assert fetch(server, "good") == CONTENT
    assert server.asked == [f"http://127.0.0.1:{server.server_port}/good/file.gz"]
    Path("disk/toy").mkdir(parents=True)
    TARGET.rename("disk/toy/file.gz")
    monkeypatch.setenv("TRAINCTL_MIRROR", Path("disk").absolute().as_uri())
    assert fetch(server, "missing") == CONTENT


def test_the_mirror_variable_replaces_every_mirror(server, monkeypatch):
    monkeypatch.setenv("TRAINCTL_MIRROR", f"http://127.0.0.1:{server.server_port}/good/")
    assert fetch(server, "missing") == CONTENT
    assert server.asked == ["/good/toy/file.gz"]


def test_a_failed_download_names_all_that_is_missing(server, monkeypatch):
    monkeypatch.setenv("TRAINCTL_MIRROR", f"http://127.0.0.1:{server.server_port}/missing")
    with pytest.raises(TrainctlError, match=r"(?s)download TREC.train.all.*also has TREC.test.all"):
        resolve(DataSettings(source="trec")).place("train")


def test_damaged_copies_are_never_used(server, caplog):
    fetch(server, "good")
    fetch(server, "good")
    (unpacked,) = Path("cache/unpacked").iterdir()
    unpacked.write_bytes(CONTENT[::-1])
    assert fetch(server, "good") == CONTENT
    TARGET.write_bytes(PACKED[:-20])
    assert fetch(server, "good") == CONTENT
    assert TARGET.read_bytes() == PACKED and TARGET.with_name("file.gz.old").read_bytes() == PACKED[:-20]
    assert "is damaged" in caplog.text


def test_what_a_killed_download_left_is_removed(server):
    TARGET.parent.mkdir(parents=True)
    TARGET.with_name(".file.gz.123.partial").write_bytes(PACKED[:20])
    assert fetch(server, "good") == CONTENT
    assert [path.name for path in TARGET.parent.iterdir() if path.suffix != ".lock"] == ["file.gz"]


def test_several_first_runs_download_once(server):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: fetch(server, "good"), range(4))) == {CONTENT}
    assert len(server.asked) == 1


def test_files_put_there_by_hand_need_nothing_written(server):
    Path("cache").write_text("not a folder")
    TARGET.parent.mkdir(parents=True)
    for name, content in (("file", CONTENT), ("file.gz", PACKED)):
        (TARGET.parent / name).write_bytes(content)
        assert fetch(server, "missing") == CONTENT
    assert sorted(os.listdir(TARGET.parent)) == ["file", "file.gz"]


def test_a_data_folder_that_cannot_be_written(server):
    Path("data").write_text("not a folder")
    with pytest.raises(TrainctlError, match=r"Cannot write data.*TRAINCTL_DATA_DIR"):
        fetch(server, "good")


def test_with_no_home_folder(server, monkeypatch):
    for variable in ("HOME", "XDG_CACHE_HOME", "TRAINCTL_DATA_DIR", "TRAINCTL_CACHE_DIR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert Path(resolve(DataSettings(source="mnist-sample")).place("train").images).is_file()
    with pytest.raises(TrainctlError, match=r"no home folder.*TRAINCTL_DATA_DIR"):
        fetch(server, "good")
    assert not os.listdir()


def test_the_manifest_covers_every_preset_and_configs_override_it():
    assert set(manifest()) == set(PRESET_FORMATS)
    for name, named in manifest().items():
        places = named.splits.values()
        used = {file for p in places for file in ((p.images, p.labels) if isinstance(p, IdxFiles) else (p,))}
        assert used == set(named.files)
        assert resolve(DataSettings(source=name)).has_files("train")
    assert resolve(DataSettings(source="penguins")).settings.target == "species"
    assert resolve(DataSettings(source="penguins", target="sex")).settings.target == "sex"
    assert not resolve(DataSettings(source="ud-atis", validation=0.1)).has_files("validation")
