import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save

from himamba_cli.models.header import metadata
from himamba_cli.models.hub import parse

COMMIT = "c0ffee" * 6 + "abcd"
REPOSITORIES = {
    "usual": ["model.safetensors"],
    "single": ["README.md", "sub/x4.safetensors"],
    "foreign": ["model.safetensors", "model.pth"],
    "several": ["a.safetensors", "b.safetensors"],
}
# huggingface-hub reads HF_ENDPOINT as it is imported, so this runs in a process of its own.
FIND = """
import sys
from himamba_cli.errors import HimambaError
from himamba_cli.models.catalogue import find_weights
from himamba_cli.models.header import read_header
for spec in sys.argv[1:]:
    try:
        print(read_header(find_weights(spec)).architecture)
    except HimambaError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    """Each file has its own address as its architecture."""

    def do_GET(self):
        body = self.do_HEAD()
        if "Range" not in self.headers:
            self.server.fetched.append(self.path)
        self.wfile.write(body)

    def do_HEAD(self):
        _, name, kind, revision, *rest = self.path.partition("?")[0].removeprefix("/api/models")[1:].split("/")
        file, body, problem = "/".join(rest), b"", None
        if name not in REPOSITORIES:
            problem = "RepoNotFound"
        elif revision not in ("main", "v1", COMMIT):
            problem = "RevisionNotFound"
        elif kind == "tree":
            body = json.dumps(
                [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in REPOSITORIES[name]]
            ).encode()
        elif file in REPOSITORIES[name]:
            fields = {"format": "pt"} if name == "foreign" else metadata(f"{name}/{file}", {})
            body = b"PK\3\4 a pickle" if file.endswith(".pth") else save({"x": np.zeros(1)}, fields)
        else:
            problem = "EntryNotFound"
        self.send_response(404 if problem else 200)
        self.send_header(
            *(("X-Error-Code", problem) if problem else ("ETag", hashlib.sha256(file.encode()).hexdigest()))
        )
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def find(hub, home, *specs):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home), "no_proxy": "*"}
    done = subprocess.run(
        [sys.executable, "-c", FIND, *specs], env=environment, capture_output=True, text=True, check=True
    )
    return done.stdout.splitlines()


def test_a_repository_is_downloaded_once_and_then_works_offline(hub, tmp_path):
    specs = ["us/usual", "us/single", "us/several:b.safetensors@v1"]
    expected = ["usual/model.safetensors", "single/sub/x4.safetensors", "several/b.safetensors"]
    assert find(hub, tmp_path, *specs) == find(hub, tmp_path, *specs) == expected
    assert sum("/resolve/" in path for path in hub.fetched) == 3

    hub.shutdown()
    hub.server_close()
    *found, missing = find(hub, tmp_path, *specs, "us/several:a.safetensors@v1")
    assert found == expected
    assert "check the name and connection" in missing


@pytest.mark.parametrize(
    ("link", "short"),
    [
        ("us/usual/", "us/usual"),
        ("us/usual/tree/v1", "us/usual@v1"),
        ("us/single/blob/refs%2Fpr%2F1/my%20x4.safetensors#top", "us/single:my x4.safetensors@refs/pr/1"),
        ("us/single/resolve/v1/sub/x4.safetensors?download=true", "us/single:sub/x4.safetensors@v1"),
    ],
)
def test_a_link_from_the_browser_means_its_repository(link, short):
    assert parse(f"https://huggingface.co/{link}")[1:] == parse(short)[1:]


def test_what_is_not_there_gets_one_line(hub, tmp_path):
    causes = {
        "us/absent": "no such file, folder or Hub repository",
        "us/usual@v2": "no revision v2",
        "us/usual:other.safetensors": "no file other.safetensors",
        "us/foreign": "another program's weights",
        "us/foreign:model.pth": "not a weights file",
        "us/several": "several models (a.safetensors, b.safetensors)",
    }
    for line, (spec, cause) in zip(find(hub, tmp_path, *causes), causes.items(), strict=True):
        assert line.startswith(f"{spec}: ") and cause in line
    assert not any("/resolve/" in path for path in hub.fetched)
