import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from moetune.errors import InputError
from moetune.models.config import read_model
from moetune.models.source import MAX_CONFIG_BYTES

CONFIG = {"hidden_size": 64, "intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
TEXT = json.dumps(CONFIG, indent=2)
NVFP4 = json.dumps({"quantization": {"quant_algo": "NVFP4"}})
FILES = {
    "/lab/moe/resolve/main/config.json": TEXT,
    "/lab/gated/resolve/main/config.json": TEXT,
    "/lab/fp4/resolve/main/config.json": TEXT,
    "/lab/fp4/resolve/main/hf_quant_config.json": NVFP4,
    "/lab/huge/resolve/main/config.json": TEXT + " " * MAX_CONFIG_BYTES,
    "/lab/page/resolve/main/config.json": "<html>",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status = 200 if self.path in FILES else 404
        if "gated" in self.path and self.headers["Authorization"] != "Bearer key":
            status = 401
        status = {"moved": 307, "broken": 500}.get(self.path.split("/")[2], status)
        self.send_response(status)
        self.send_header("Location", self.path.replace("moved", "moe"))
        self.end_headers()
        self.wfile.write(FILES.get(self.path, "").encode())

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A local stand-in for the hub, with an empty cache and no token."""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield
        server.shutdown()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_its_folder_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "config.json").write_text(TEXT, encoding, newline="\r\n")
    for location in (tmp_path, tmp_path / "config.json"):
        assert dict(read_model(str(location)).fields) == CONFIG


def test_a_separate_quantisation_file_counts(tmp_path):
    (tmp_path / "config.json").write_text(TEXT)
    (tmp_path / "hf_quant_config.json").write_text(NVFP4)
    for location in (str(tmp_path), "lab/fp4"):
        assert read_model(location).dtype == "nvfp4"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1]", "not a model config"),
        ('{"a":' * 100_000, "deeper than the limit"),
        (" " * (MAX_CONFIG_BYTES + 1), "limit of 8 MiB"),
        (TEXT[:20], "not valid JSON"),
    ],
    ids=["list", "deep", "large", "cut"],
)
def test_unusable_files(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_model(str(tmp_path))


@pytest.mark.parametrize("model_id", ["lab/moe", "lab/moved"])
def test_a_hub_id(model_id):
    assert dict(read_model(model_id).fields) == CONFIG


def test_the_users_token_opens_a_gated_model(monkeypatch):
    with pytest.raises(InputError, match="HF_TOKEN"):
        read_model("lab/gated")
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "key")
    assert read_model("lab/gated").experts == 8


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("lab/absent", "neither a local path nor a hub model"),
        ("lab/broken", "500"),
        ("lab/huge", "limit of 8 MiB"),
        ("lab/page", "not valid JSON"),
        ("lab/config.json", "not a file, a folder or a hub id"),
        ("../lab/moe", "not a file, a folder or a hub id"),
        ("", "not a file, a folder or a hub id"),
    ],
)
def test_unusable_locations(location, cause):
    with pytest.raises(InputError, match=cause):
        read_model(location)


def test_offline_only_the_hubs_cache_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = tmp_path / "hub/models--lab--cached"
    (cached / "snapshots/abc").mkdir(parents=True)
    (cached / "snapshots/abc/config.json").write_text(TEXT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    assert read_model("lab/cached").experts == 8
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        read_model("lab/moe")
