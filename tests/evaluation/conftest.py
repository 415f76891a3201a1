import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        if self.path not in site.files:
            return self.send_error(404)
        body = site.files[self.path]
        stamp = f'"{hash(body)}"'
        resumes = site.ranges and self.headers["Range"] and self.headers["If-Range"] == stamp
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if resumes else 0
        site.starts.append(start)
        self.send_response(206 if resumes else 200)
        self.send_header("ETag", stamp)
        self.send_header("Content-Type", "text/html" if body.startswith(b"<") else "application/octet-stream")
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        self.wfile.write(body[start : site.breaks_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A server on loopback for `site.files`, and an empty cache."""
    monkeypatch.setenv("HIMAMBA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.starts, server.ranges, server.breaks_at = {}, [], True, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
