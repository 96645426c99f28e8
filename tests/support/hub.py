"""A stand-in for the Hub on 127.0.0.1, with one repository. It has tokens, privacy, branches and dropped lines."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPO, TOKEN = "me/model", "hf_standInSecret"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.files, self.other_branches, self.commits, self.requests = {}, {}, 0, 0
        self.private, self.fault, self.history = None, None, {}
        self.url = f"http://127.0.0.1:{self.server_port}"

    @property
    def branches(self):
        return {"main": self.files} | self.other_branches

    def head(self, branch):
        """A commit's hash, from which `branch_in` can tell the branch."""
        return f"{list(self.branches).index(branch):020x}{self.commits:020x}"

    def branch_in(self, path):
        parts = set(path.split("/"))
        return next((branch for branch in self.branches if {branch, self.head(branch)} & parts), "main")

    def replace_files(self, folder):
        """With those of a folder, in a new commit. The earlier ones can still be asked for."""
        self.history[self.head("main")] = self.files
        self.files = {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}
        self.commits += 1

    def commit_in(self, path):
        return next((commit for commit in self.history if commit in path), self.head(self.branch_in(path)))

    def commit(self, branch, lines):
        files = self.branches[branch]
        for line in map(json.loads, lines):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        self.commits += 1
        return {"commitOid": self.head(branch), "commitUrl": f"{self.url}/{REPO}/commit/{self.head(branch)}"}


class _Request(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        standard = {
            "Content-Length": len(body),
            "Content-Type": "application/json",
            "X-Repo-Commit": self.server.commit_in(self.path),
        }
        for name, value in (standard | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.requests += 1
        if self.path.endswith("/validate-yaml"):
            self.answer({})
        elif (given := self.headers["Authorization"]) != f"Bearer {TOKEN}" or hub.fault == "refuse":
            self.answer({"error": f"No rights for {given}"}, 403 if hub.fault else 401)
        elif self.path.endswith("/repos/create"):
            request = json.loads(body)
            if hub.private is None:
                hub.private = request.get("private") or request.get("visibility") == "private"
            self.answer({"url": f"{hub.url}/{REPO}"})
        elif "/branch/" in self.path:
            if (branch := self.path.rpartition("/")[2]) not in hub.branches:
                hub.other_branches[branch] = dict(hub.files)
            self.answer({})
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": file["path"]} | modes for file in json.loads(body)["files"]]})
        elif hub.fault != "drop":
            self.answer(hub.commit(self.path.rpartition("/")[2], body.splitlines()))

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        name = path.removeprefix(f"/{REPO}/resolve/").partition("/")[2]
        files = hub.history.get(commit := hub.commit_in(path), hub.branches[hub.branch_in(path)])
        if isinstance(hub.fault, int):
            self.answer({}, hub.fault)
        elif name in files:
            self.answer(files[name], headers={"ETag": hashlib.sha1(files[name]).hexdigest()})
        elif path == f"/api/models/{REPO}" or "/revision/" in path:
            siblings = [{"rfilename": each} for each in files]
            self.answer({"id": REPO, "sha": commit, "private": hub.private, "siblings": siblings})
        elif "/tree/" in path and path.count("/") == 6:
            self.answer(
                [{"type": "file", "path": each, "size": len(data), "oid": each} for each, data in files.items()]
            )
        else:
            self.answer({}, 404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def hub_with_client(monkeypatch, tmp_path):
    """The real client, in this process, pointed at the stand-in."""
    with running_hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        # Transformers caches one client, which would keep calling an earlier test's address.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        server.environment = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": tmp_path / "home",
            "HF_HUB_CACHE": None,
            "HF_HUB_OFFLINE": None,
            "HF_HUB_DISABLE_XET": 1,
        }
        yield server
