"""A stand-in for Hugging Face on loopback, with one model: some/model."""

import collections
import contextlib
import hashlib
import http.server
import json
import os
import re
import shutil
import threading
from pathlib import Path
from urllib.parse import urlsplit

COMMIT = "c" * 40


@contextlib.contextmanager
def hub_with(folder):
    """Gives its URL, and the bytes that it has sent of each of the folder's files."""
    paths = (file for file in folder.rglob("*") if file.is_file())
    files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in paths}
    facts = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    tree = [{"type": "file", "path": n, "size": len(b), "oid": COMMIT} for n, b in files.items()]
    sent = collections.Counter()  # The key "" is for listings.

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            name = path.partition("/resolve/")[2].partition("/")[2]
            body = files.get(name) or json.dumps(tree if "/tree/" in path else facts).encode()
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
                body = body[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                sent[name] += len(body)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()


def put_repository(cache, name, folder, commit=COMMIT):
    """Caches a folder as huggingface_hub does, with links to blobs. Gives its snapshot."""
    root = cache / f"models--{name.replace('/', '--')}"
    for file in filter(Path.is_file, folder.rglob("*")):
        blob = root / "blobs" / hashlib.sha1(file.read_bytes()).hexdigest()
        link = root / "snapshots" / commit / file.relative_to(folder)
        for path in blob, link, root / "refs/main":
            path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, blob)
        link.symlink_to(os.path.relpath(blob, link.parent))
    (root / "refs/main").write_text(commit)
    return root / "snapshots" / commit
