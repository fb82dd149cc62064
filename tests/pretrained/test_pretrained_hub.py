"""Models by name, from a stand-in for the Hugging Face hub on the loopback address."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from tiny_models import config_for, labelled_lines, publish, trunk

COMMIT = "c0ffee" + "0" * 34
STALE = "5" * 40  # us/mirrored names this commit, and has no files of it


class Hub(BaseHTTPRequestHandler):
    """It has us/tiny; us/gated, whose files are refused; us/pickled, which has no safetensors; and us/mirrored."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        _, name, action, revision, *file = [*path.removeprefix("/api/models").strip("/").split("/"), "", "", ""]
        files = {each.name: each.read_bytes() for each in self.server.folder.iterdir()}
        if name == "pickled":
            files["pytorch_model.bin"] = files.pop("model.safetensors")
        if name not in ("tiny", "gated", "pickled", "mirrored"):
            self.answer(401, error="RepoNotFound")
        elif revision == STALE:
            self.answer(404)
        elif revision not in ("", "main", COMMIT):
            self.answer(404, error="RevisionNotFound")
        elif action == "tree":
            tree = [
                {"type": "file", "path": key, "size": len(body), "oid": digest(body)} for key, body in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif action != "resolve":
            siblings = [{"rfilename": key} for key in files]
            commit = STALE if name == "mirrored" and revision != COMMIT else COMMIT
            self.answer(200, json.dumps({"id": f"us/{name}", "sha": commit, "siblings": siblings}).encode())
        elif name == "gated":
            self.answer(403, error="GatedRepo")
        elif file[0] in files:
            self.answer(200, files[file[0]])
        else:
            self.answer(404, error="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{digest(body)}"', "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def hub():
    publish("bert", "published")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = Path("published").resolve()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def train(hub, out, offline=False, **layer):
    """In a process of its own, since the library reads its environment on import."""
    config = config_for(labelled_lines(), trunk(**{"model": "us/tiny"} | layer, head=True))
    Path("config.yaml").write_text(yaml.safe_dump(config))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": os.path.abspath("cache"),
        "HF_HUB_OFFLINE": str(int(offline)),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "*",
    }
    command = [sys.executable, "-m", "trainctl", "train", "config.yaml", "--out", out, "--set", "train.epochs=0"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "Traceback" not in done.stderr
    return done.returncode, " ".join(done.stderr.split())


def test_a_model_is_downloaded_once_and_pinned(hub):
    status, said = train(hub, "run", offline=True)
    assert (status, "HF_HUB_OFFLINE is set" in said) == (1, True)
    assert train(hub, "run")[0] == 0
    assert yaml.safe_load(Path("run/config.yaml").read_text())["network"][0]["revision"] == COMMIT
    hub.shutdown(), hub.server_close()
    assert train(hub, "offline", offline=True)[0] == train(hub, "unreachable")[0] == 0
    status, said = train(hub, "other", model="us/other")
    assert (status, "Cannot download us/other" in said) == (1, True)


def test_a_mirror_that_names_a_stale_commit_gives_that_of_its_files(hub):
    assert train(hub, "run", model="us/mirrored")[0] == 0
    assert yaml.safe_load(Path("run/config.yaml").read_text())["network"][0]["revision"] == COMMIT


@pytest.mark.parametrize(
    ("layer", "status", "message"),
    [
        ({"model": "us/tinny"}, 2, "neither a folder nor a model"),
        ({"model": "a/b/c"}, 2, "neither a folder nor a model"),
        ({"revision": "v9"}, 2, "has no revision 'v9'"),
        ({"model": "us/gated"}, 1, "is gated"),
        ({"model": "us/pickled"}, 2, "a pickle can run code"),
    ],
)
def test_what_the_hub_refuses_is_explained(hub, layer, status, message):
    found, said = train(hub, "run", **layer)
    assert message in said
    assert found == status
