"""Stands in for W&B's server on loopback, so that W&B's real client can log to it, resume from it and sync to it."""

import json
import re
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def rounds(self):
        return [row["round"] for row in self.history]

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items()}


class Server(ThreadingHTTPServer):
    """While `down`, it answers every request with an error that clients retry."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.runs, self.down = f"http://127.0.0.1:{self.server_port}", defaultdict(StoredRun), False
        self.uploads, self.committed = {}, []  # files by their path, and the names of artifacts
        self.strays = []  # what it was asked for as a proxy, and refused
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def Viewer(self):
        return {"viewer": {"id": "me", "entity": "team", "username": "me", "teams": {"edges": []}}}

    def RunResumeStatus(self, name, **_):
        if (run := self.runs.get(name)) is None:
            return {}
        bucket = {
            "name": name,
            "config": run.fields["config"],
            "tags": run.fields.get("tags", []),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }
        return {"model": {"bucket": bucket}}

    def UpsertBucket(self, name, **given):
        fields = self.runs[name].fields
        fields.update({key: value for key, value in given.items() if value is not None})
        project = {"name": fields["project"], "entity": {"name": "team"}}
        bucket = {"id": name, "name": name, "displayName": fields.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket}}

    def CreateRunFiles(self, files, **_):
        places = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in files]
        return {"createRunFiles": {"uploadHeaders": [], "files": places}}

    def ArtifactType(self, **_):
        return {"project": None}

    def CreateArtifact(self, input):
        artifact = {"id": input["artifactCollectionName"], "state": "PENDING", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def CreateArtifactManifest(self, **_):
        manifest = {"artifactManifest": {"id": "manifest", "file": self._place("manifest")}}
        return {"createArtifactManifest": manifest, "updateArtifactManifest": manifest}

    UpdateArtifactManifest = CreateArtifactManifest

    def CreateArtifactFiles(self, input):
        nodes = [
            self._place(file["name"]) | {"artifact": {"id": file["artifactID"]}}
            for file in input["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def CommitArtifact(self, artifactID):
        self.committed.append(artifactID)
        return {}

    def _place(self, name):
        return {"uploadUrl": f"{self.url}/{name}", "uploadHeaders": []}

    def stream(self, name, files=None, exitcode=None, **_):
        run = self.runs[name]
        if chunk := (files or {}).get("wandb-history.jsonl"):
            lines = [json.loads(line) for line in chunk["content"]]
            run.history[chunk["offset"] : chunk["offset"] + len(lines)] = lines
        if chunk := (files or {}).get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        if exitcode is not None:
            run.exit_code = exitcode


class Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.strays.append(self.path)
        self.send_error(403)

    do_GET = do_CONNECT

    def do_POST(self):
        if not self.path.startswith("/"):
            self.do_CONNECT()
            return
        content, server, data = self.rfile.read(int(self.headers["Content-Length"])), self.server, {}
        if not server.down and self.path.endswith("/file_stream"):
            server.stream(self.path.split("/")[-2], **json.loads(content))
        elif not server.down and self.path == "/graphql":
            request = json.loads(content)
            if operation := getattr(
                server, re.search(r"(?:query|mutation) (\w+)", request["query"])[1], None
            ):
                data = operation(**request.get("variables") or {})
        elif not server.down:
            server.uploads[self.path] = content
        body = json.dumps({"data": data}).encode()
        with suppress(ConnectionError):  # the client has given up
            self.send_response(503 if server.down else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
