"""A stand-in for Hugging Face on a loopback port. It serves the folders under `served/` as models.

It answers any request for the model `refused/403` with that status, and likewise for any other.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

REVISION = "5" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status = 404
        body = b""
        headers = {"X-Error-Code": "RepoNotFound"}
        listing = re.match(r"/api/models/(.+)/tree/", self.path)
        download = re.match(r"/(.+)/resolve/\w+/(.+)", self.path)
        name = (listing or download)[1]
        if refusal := re.fullmatch(r"refused/(\d+)", name):
            status = int(refusal[1])
            headers = {}
        elif (folder := self.server.root / name).is_dir():
            if listing:
                files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
                entries = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
                status = 200
                body = json.dumps(entries).encode()
                headers = {}
            elif (folder / download[2]).is_file():
                body = (folder / download[2]).read_bytes()
                status = 200
                headers = {"ETag": hashlib.sha256(body).hexdigest()}
            else:
                headers = {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": REVISION, "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(root):
    """Yield the server's address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root = Path(root).absolute()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
