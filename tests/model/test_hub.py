"""Downloads, the cache and error messages. The real hub client connects to a local mock server."""

import errno
import os
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import huggingface_hub
import pytest
from huggingface_hub import constants

from ugg4d import UserError
from ugg4d.model.hub import PINNED_REVISIONS, fetch_file, fetch_files


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = self.server.response
        self.send_response(status)
        revision, name = self.path.split("/resolve/")[1].split("/", 1)
        commit = self.server.main if revision == "main" else revision
        self.body = f"{name} at {commit[0]}".encode()
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", sha256(self.body).hexdigest())
        self.send_header("Content-Length", str(len(self.body)))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()

    def do_GET(self):
        if self.path.endswith(self.server.failing_name) or "/resolve/" not in self.path:
            self.send_error(404)
            return
        self.do_HEAD()
        self.wfile.write(self.body)
        self.server.main = self.server.next_main or self.server.main

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        server.response, server.failing_name = (200, None), "none"
        server.main, server.next_main = "a" * 40, None
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (401, "GatedRepo", "is gated: accept its terms"),
        (401, "RepoNotFound", "no such repository"),
        (404, "EntryNotFound", "has no such file"),
        (429, None, "too many requests"),
        (503, None, r"server error \(HTTP 503\)"),
    ],
)
def test_http_error_is_explained(hub, status, code, cause):
    hub.response = (status, code)
    with pytest.raises(UserError, match=f"could not download a.json of some/model: .*{cause}"):
        fetch_file("some/model", "a.json")


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        RuntimeError(f"I/O: {os.strerror(errno.ENOSPC)} (28)"),
    ],
)
def test_full_disk_error_names_cache_directory(hub, tmp_path, monkeypatch, error):
    def download(source, name, revision):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=r"hub is not writable \(No space.*HF_HOME"):
        fetch_file("some/model", "a.json")


def test_offline_mode_and_invalid_name_are_explained(hub, monkeypatch):
    with pytest.raises(UserError, match="neither a directory nor"):
        fetch_file("not/a/name", "a.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        fetch_file("some/model", "a.json")


def read_files(*names, source="some/model"):
    return [path.read_text() for path in fetch_files([(source, name) for name in names])]


def test_new_commit_does_not_hide_cached_files(hub, monkeypatch):
    huggingface_hub.hf_hub_download("some/model", "vae/a.json")
    hub.main = "b" * 40
    huggingface_hub.hf_hub_download("some/model", "b.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_files("vae/a.json") + read_files("b.json") == ["vae/a.json at a", "b.json at b"]


def test_download_that_is_interrupted_before_new_commit_returns_files_of_one_commit(hub):
    hub.failing_name = "b.json"
    with pytest.raises(UserError, match=r"could not download b\.json"):
        read_files("a.json", "b.json")
    hub.failing_name, hub.main, hub.next_main = "none", "b" * 40, "c" * 40
    assert read_files("a.json", "b.json") == ["a.json at b", "b.json at b"]


@pytest.mark.parametrize("source", PINNED_REVISIONS)
def test_pinned_repository_ignores_main_and_agrees_with_client_look_up(hub, monkeypatch, source):
    revision = PINNED_REVISIONS[source]
    assert read_files("a.json", source=source) == [f"a.json at {revision[0]}"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    expected = huggingface_hub.try_to_load_from_cache(source, "a.json", constants.HF_HUB_CACHE, revision)
    assert str(fetch_file(source, "a.json")) == expected
