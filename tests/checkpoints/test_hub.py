"""What is fetched from the Hub, and what happens when it cannot be reached."""

import shutil
import threading
import time
import traceback
import types

import huggingface_hub
import pytest
from huggingface_hub import constants

import jquant
from jquant.errors import ModelNotFoundError, SchemeError, UnsupportedModelError
from tests import tiny
from tests.checkpoints.harness import fingerprint, quantized_llama, small_llama
from tests.checkpoints.hub import NAME, Hub, commit_of

NEEDED = ["config.json", "generation_config.json", "model.safetensors"]
TOKEN = "hf_madeUpForThisTest"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The only server that the client can find, with an empty cache and none of this machine's credentials."""
    with Hub() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        no_waiting = types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", no_waiting)
        huggingface_hub.close_session()
        server.branches["main"] = folder = tiny.edited(small_llama()[1])
        for name in ("pytorch_model.bin", "other.safetensors", "tokenizer.json", "README.md"):
            (folder / name).write_text("unneeded")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def load(source=NAME, **options):
    return jquant.load(source, backend="reference", **options)


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_only_the_needed_files_are_fetched_and_only_once(hub, tmp_path):
    model = load()
    assert fingerprint(model) == fingerprint(load()) == fingerprint(load(small_llama()[1]))
    assert sorted(hub.fetched) == NEEDED
    jquant.save(model, tmp_path / "saved")
    assert hub.fetched[3:] == ["tokenizer.json"]


def test_no_weights_are_fetched_for_a_model_that_its_config_rules_out(hub):
    hub.branches = {"main": tiny.edited(small_llama()[1], model_type="mamba"), "gptq": quantized_llama("gptq2")[0]}
    with pytest.raises(UnsupportedModelError):
        load()
    with pytest.raises(SchemeError):
        load(revision="gptq", quantize="int8")
    assert hub.fetched == ["config.json"] * 2


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_of_many_years(hub, monkeypatch, name):
    monkeypatch.setattr(constants, name, 10**9)
    load()
    assert "model.safetensors" in hub.fetched


def test_a_revision_and_a_subfolder_of_a_saved_model(hub, tmp_path):
    expected = load(quantized_llama("gptq2")[0])
    jquant.save(expected, tmp_path / "branch" / "small")
    hub.branches["packed"] = tmp_path / "branch"
    model = load(revision="packed", subfolder="small")
    assert fingerprint(model) == fingerprint(expected) == fingerprint(load(tmp_path / "branch", subfolder="small"))
    assert model.origin.revision == commit_of("packed")
    for source, revision in ((NAME, "absent"), ("nobody/nothing", None)):
        with pytest.raises(ModelNotFoundError, match="Check the name and the revision"):
            load(source, revision=revision)


def test_a_mirror_that_lags_behind_its_newest_commit(hub):
    hub.announced = commit_of("newer")
    assert load().origin.revision == commit_of("main")


def test_a_hub_that_does_not_answer_is_asked_once(hub, monkeypatch):
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("It retries for 23 s."))
    with pytest.raises(ModelNotFoundError, match="connection"):
        load()


def test_a_token_opens_a_private_model_and_is_kept_nowhere(hub, tmp_path):
    hub.token = TOKEN
    for wrong in (None, f"{TOKEN}2", f"{TOKEN}\n2"):
        with pytest.raises(ModelNotFoundError, match="token") as caught:
            load(token=wrong)
        assert TOKEN not in "".join(traceback.format_exception(caught.value))
    model = load(token=TOKEN)
    jquant.save(model, tmp_path / "saved", token=TOKEN)
    assert TOKEN not in repr(model.origin)
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", ["generation_config.json", "quanto_qmap.json", "model.safetensors"])
def test_a_broken_connection_never_makes_a_file_look_absent(hub, name, monkeypatch):
    hub.branches["main"], hub.dropped = quantized_llama("quanto4")[0], {name}
    for _ in range(2):
        with pytest.raises(ModelNotFoundError, match=name):
            load()
        go_offline(monkeypatch)


def test_offline_the_cache_also_knows_what_is_absent(hub, monkeypatch):
    (hub.branches["main"] / "generation_config.json").unlink()
    online = load()
    go_offline(monkeypatch)
    offline = load()
    assert fingerprint(offline) == fingerprint(online) and offline.origin == online.origin


def test_offline_with_a_cache_that_another_library_filled(hub, monkeypatch):
    hub.branches["main"] = folder = tiny.save(small_llama()[0], max_shard_size="50KB")
    for path in folder.iterdir():
        snapshot = huggingface_hub.hf_hub_download(NAME, path.name).removesuffix(path.name)
    go_offline(monkeypatch)
    assert fingerprint(load()) == fingerprint(load(folder))
    shutil.move(f"{snapshot}generation_config.json", f"{snapshot}moved")
    with pytest.raises(ModelNotFoundError, match=r"generation_config\.json"):
        load()
