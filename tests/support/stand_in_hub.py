"""The few routes of the Hugging Face hub that an upload needs, on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import huggingface_hub


class StandInHub(ThreadingHTTPServer):
    """While it is entered, the hub's client talks to it. Only the token `hf_good` may write."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # the files of each repository's last commit
        self.is_private = {}  # for each repository that exists
        self.received = []  # every request's path, headers and body

    def __enter__(self):
        self.patch = mock.patch.multiple(
            huggingface_hub.constants, ENDPOINT=self.url, HF_HUB_DISABLE_XET=True, HF_HUB_OFFLINE=False
        )
        self.patch.start()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.patch.stop()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    @property
    def repository(self):
        return "/".join(self.path.partition("?")[0].split("/")[3:5])

    def do_GET(self):
        if self.repository in self.server.is_private:
            self.answer(200, {"id": self.repository, "private": self.server.is_private[self.repository]})
        else:
            self.answer(404, {}, {"X-Error-Code": "RepoNotFound"})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.received.append(f"{self.path}{self.headers}".encode() + body)
        if self.headers["Authorization"] != "Bearer hf_good" and "validate-yaml" not in self.path:
            self.answer(403, {})
        elif self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"me/{request['name']}"
            hub.is_private.setdefault(name, bool(request.get("private")) or request.get("visibility") == "private")
            self.answer(200, {"url": f"{hub.url}/{name}"})
        elif "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            files = [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]
            self.answer(200, {"files": files})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.repositories[self.repository] = {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.answer(200, {"commitUrl": f"{hub.url}/{self.repository}/commit/{'a' * 40}", "commitOid": "a" * 40})
        else:
            self.answer(200, {})

    def answer(self, status, content, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass
