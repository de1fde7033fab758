"""A stand-in for the Hub on the loopback interface, which serves folders and records what is fetched."""

import hashlib
import http.server
import json
import re
import urllib.parse

NAME = "someone/model"
_ROUTE = re.compile(rf"(?:/api/models)?/{NAME}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


class Hub(http.server.ThreadingHTTPServer):
    """Attributes:
    branches: the folder that each serves.
    token: what a request must bear, if anything.
    dropped: the names of files for which the connection breaks.
    announced: a commit to call the newest, though its files are not there.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.token, self.dropped, self.fetched = {}, None, set(), []
        self.announced = None


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server, _ROUTE.fullmatch(urllib.parse.unquote(urllib.parse.urlsplit(self.path).path))
        if route is None or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self._reply(401, code="RepoNotFound")
        kind, revision, name = route.groups()
        branch = next((branch for branch in hub.branches if (revision or "main") in (branch, commit_of(branch))), None)
        if branch is None:
            return self._reply(404, code="RevisionNotFound")
        folder = hub.branches[branch]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if kind == "tree":
            listing = [{"type": "file", "path": path, "size": len(files[path]), "oid": "0" * 40} for path in files]
            return self._reply(200, json.dumps(listing).encode())
        if kind != "resolve":
            return self._reply(200, json.dumps({"id": NAME, "sha": hub.announced or commit_of(branch)}).encode())
        if name in hub.dropped:
            return None
        if name not in files:
            return self._reply(404, code="EntryNotFound", commit=commit_of(branch))
        if self.command == "GET":
            hub.fetched.append(name)
        return self._reply(200, files[name], commit=commit_of(branch))

    do_HEAD = do_GET

    def _reply(self, status, body=b"", code="", commit=""):
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
