"""Folders, and the real clients of the Hub and of wandb against stand-ins on loopback."""

import base64
import hashlib
import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb
from huggingface_hub import constants

import zoo
from tests.tracking.server import Handler, Server
from zoo.cli import main


def test_the_folder_of_zoo_fit_loads_without_its_data(in_scratch, tmp_path):
    rows = "".join(f"{at},{'ab'[at % 2]},{3 * at + 100}\n" for at in range(30))
    (table := tmp_path / "t.csv").write_text(f"size,kind,price\n{rows}")
    words = "table/continuous-mlp --data.path t.csv --model.width 4 --trainer.max_epochs 1"
    assert main(["fit", *words.split(), "--out", "run"]) == 0
    table.rename(tmp_path / "new.csv")
    loaded = zoo.load("run")
    assert loaded.target_name == "price"
    assert len(loaded.predict("new.csv")) == 30


def test_a_folder_is_never_guessed_at(saved, tmp_path):
    with pytest.raises(ValueError, match=r"(?s)several models.*model.ckpt.*model.safetensors"):
        zoo.load(saved.file.parent)
    for name in ("a/network/final", *(f"b/network/checkpoints/step-{n}" for n in (9, 10))):
        (file := tmp_path / f"out/{name}.ckpt").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(saved.checkpoint, file)
    assert saved.is_given_by(zoo.load(tmp_path / "out/a"))
    with pytest.raises(ValueError, match="several models"):
        zoo.load(tmp_path / "out")
    with pytest.raises(ValueError, match=r"has not finished.*step-10.ckpt"):
        zoo.load(tmp_path / "out/b")
    (logs := tmp_path / "root/lightning_logs/version_0/checkpoints").mkdir(parents=True)
    shutil.copy(saved.checkpoint, logs)
    assert all(saved.is_given_by(zoo.load(folder)) for folder in logs.parents[:3])
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="holds no model"):
        zoo.load(tmp_path / "empty")
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'model.ckpt'"):
        zoo.load(saved.checkpoint.with_stem("modle"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "is empty"),
        ("CIFAR10/ConvNet", "Did you mean 'cifar10/convnet'"),
        ("hf://repo", "must have the form"),
        ("hf://buckets/lab/digits/model.safetensors", "is a bucket"),
        ("wandb://a/b/c/d", "must have the form"),
        ("s3://bucket/model.ckpt", "only hf:// and wandb://"),
    ],
)
def test_a_malformed_address_is_refused_before_any_request(source, message):
    with pytest.raises(ValueError, match=message):
        zoo.load(source)


def test_a_missing_client_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"continuum-zoo\[hub\]"):
        zoo.load("hf://lab/digits")


class Files(BaseHTTPRequestHandler):
    """Serves `server.files`, with the headers that the Hub's client reads."""

    def do_GET(self):
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", hashlib.sha1(self.path.encode()).hexdigest())
        self.send_header("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if content and self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "AGENT_HARNESSES_PATH": str(tmp_path / "harnesses"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value, raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


def test_the_hub_serves_a_file_or_a_revisions_checkpoint_and_then_its_cache(hub, saved):
    hub.files = {
        "/lab/digits/resolve/main/model.safetensors": saved.file.read_bytes(),
        "/lab/digits/resolve/v2/runs/a.ckpt": saved.checkpoint.read_bytes(),
    }
    assert saved.is_given_by(zoo.load("hf://lab/digits"))
    assert saved.is_given_by(zoo.load("hf://lab/digits@v2/runs/a.ckpt"))
    with pytest.raises(OSError, match=r"Cannot fetch model.safetensors of hf://lab/other: 404"):
        zoo.load("hf://lab/other")
    hub.files, constants.HF_HUB_OFFLINE = {}, True
    assert saved.is_given_by(zoo.load("hf://lab/digits"))


@pytest.mark.parametrize(
    ("address", "path"),
    [
        ("lab/digits@refs/pr/3", "lab/digits/resolve/refs%2Fpr%2F3/model.safetensors"),
        ("lab/digits@refs/pr/3/a/b.bin", "lab/digits/resolve/refs%2Fpr%2F3/a/b.bin"),
        ("lab/digits@new%2Fhead/b.bin", "lab/digits/resolve/new%2Fhead/b.bin"),
        ("models/lab/digits", "lab/digits/resolve/main/model.safetensors"),
        ("datasets/lab/digits/b.bin", "datasets/lab/digits/resolve/main/b.bin"),
    ],
)
def test_an_address_means_what_it_means_to_the_hub(hub, saved, address, path):
    hub.files = {f"/{path}": saved.file.read_bytes()}
    assert saved.is_given_by(zoo.load(f"hf://{address}"))


class Artifacts(Server):
    """Holds `model-run:best`, with the two files that a run with --wandb stores."""

    def __init__(self, checkpoint):
        super().__init__()
        self.RequestHandlerClass = type("Both", (Files, Handler), {})
        self.entries = {"model.ckpt": checkpoint, "config.yaml": b"version: 1\n"}
        contents = {
            name: {"digest": base64.b64encode(hashlib.md5(c).digest()).decode(), "size": len(c)}
            for name, c in self.entries.items()
        }
        manifest = {"version": 1, "storagePolicy": "wandb-storage-policy-v1", "contents": contents}
        self.files = {f"/{name}": content for name, content in self.entries.items()}
        self.files["/manifest"] = json.dumps(manifest | {"storagePolicyConfig": {}}).encode()

    def answer(self, query, variables):
        if "query ArtifactMembershipByName" in query:
            found = self.membership() if variables["name"] == "model-run:best" else None
            return {"project": {"artifactCollectionMembership": found}}
        if "query FetchArtifactManifest" in query:
            return {
                "artifact": {"currentManifest": {"file": {"directUrl": f"{self.url}/manifest"}}}
            }
        if "query GetArtifactMembershipFileUrls" in query:
            edges = [{"node": {"name": n, "directUrl": f"{self.url}/{n}"}} for n in self.entries]
            files = {"pageInfo": {"hasNextPage": False, "endCursor": None}, "edges": edges}
            collection = {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
            return {"project": {"artifactCollection": collection}}
        return super().answer(query, variables)

    def membership(self):
        project = {"id": "1", "internalId": "1", "name": "zoo", "entity": {"name": "lab"}}
        collection = {"__typename": "ArtifactSequence", "name": "model-run", "project": project}
        shared = {"id": "1", "versionIndex": 0, "createdAt": "2026-01-01T00:00:00"}
        artifact = {
            **shared,
            **dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt")),
            "artifactSequence": collection,
            "artifactType": {"name": "model"},
            "ttlDurationSeconds": -2,
            "ttlIsInherited": False,
            "tags": [],
            "state": "COMMITTED",
            "size": sum(map(len, self.entries.values())),
            "digest": "0",
            "fileCount": len(self.entries),
        }
        aliases = [{"id": alias, "alias": alias} for alias in ("v0", "best")]
        return shared | {"aliases": aliases, "artifactCollection": collection, "artifact": artifact}


@pytest.fixture
def artifacts(saved, in_scratch, tmp_path):
    before = dict(os.environ)  # wandb sets variables of its own
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    with Artifacts(saved.checkpoint.read_bytes()) as server:
        folders = "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"
        os.environ.update(
            dict.fromkeys(folders, str(tmp_path / "home")),
            NETRC=str(tmp_path / "netrc"),
            NO_PROXY="127.0.0.1",
            WANDB_BASE_URL=server.url,
            WANDB_API_KEY="0" * 40,
            WANDB_ERROR_REPORTING="false",
        )
        wandb.teardown()
        yield server
        wandb.teardown()
        server.shutdown()
    os.environ.clear()
    os.environ.update(before)


def test_a_runs_artifact_loads_by_its_alias(artifacts, saved):
    assert saved.is_given_by(zoo.load("wandb://lab/zoo/model-run:best"))
    with pytest.raises(OSError, match=r"Cannot fetch wandb://.*'model-run:latest' not found"):
        zoo.load("wandb://lab/zoo/model-run")
