"""No password or token reaches a file or the console, and another one makes no other experiment."""

import base64
import http.server
import threading
from functools import partial

import pytest
from omegaconf import OmegaConf

import runner
from runner.base.secrets import masked
from runner.cli import presets
from runner.config.recipes import build
from tests.domains.weather.harness import globe
from tests.store.test_changes import weather
from tests.support.meddling import HERE
from tests.support.parts import own
from tests.support.runs import QUIET, assert_same_bits, cli, compose, summary

FIRST, SECOND = "made-up-first", "made-up-second"


def assert_holds_no_secret(folder, *commands):
    contents = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    contents |= {number: (done.stdout + done.stderr).encode() for number, done in enumerate(commands)}
    assert not [name for name, content in contents.items() if b"made-up" in content]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("data.path='s3://me:p@ss@host:80/a'", "data.path='s3://me:***@host:80/a'"),
        (
            "https://token@host/a?x=1&X-Amz-Signature=abc&sig=d",
            "https://***@host/a?x=1&X-Amz-Signature=***&sig=***",
        ),
        ("+data.api_key=abc seed=1", "+data.api_key=*** seed=1"),
        (f"token: hf_{'a' * 34}", "token: hf_***"),
        ("https://me:${oc.env:T}@host/a?token=${oc.env:T}", None),
        ("http://host:80/a@b abfs://box@account/a data.input_key=x pad_token=a batch_tokens=8", None),
    ],
)
def test_masking(text, expected):
    assert masked(text) == (expected or text)


def test_only_secrets_stay_references(monkeypatch):
    values = {"A": "a/b@c", "LR": "0.5", "YEAR": "2020", "EOS_TOKEN": "<e>", "HF_TOKEN": "t"}
    for name, value in (values | {"URL": "https://me:pw@host/a"}).items():
        monkeypatch.setenv(name, value)
    given = {
        "lr": "${oc.decode:${oc.env:LR}}",
        "text": ["${oc.env:EOS_TOKEN}", "${oc.env:UNSET_TOKEN,usual}"],
        "url": "https://me:${oc.env:A}@host/${oc.env:YEAR}.zarr?v=${oc.env:A}",
        "copy": {"of": "${url}"},
        "whole": "${oc.env:URL}/b",
        "password": "${oc.env:A}",
        "login": "Bearer ${oc.env:HF_TOKEN}",
    }
    url = "https://me:${oc.env:A}@host/2020.zarr?v=${oc.env:A}"
    stored = presets.resolved(OmegaConf.create(given))
    assert stored == given | {"lr": 0.5, "text": ["<e>", "usual"], "url": url, "copy": {"of": url}}
    expected = OmegaConf.to_container(OmegaConf.create(given), resolve=True)
    assert build({"_target_": "builtins.dict", **stored}) == expected


class Guarded(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        login = base64.b64encode(f"me:{self.server.password}".encode()).decode()
        if self.headers["Authorization"] == f"Basic {login}":
            return super().send_head()
        return self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("served")
    globe().to_zarr(folder / "a.zarr", zarr_format=2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=folder)) as served:
        served.password = FIRST
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


def remote(server, password):
    return f"'http://me:{password}@127.0.0.1:{server.server_port}/a.zarr'"


@pytest.mark.slow
def test_a_password_from_the_environment_serves_every_command(tmp_path, server, monkeypatch):
    keys = [*weather(remote(server, "${oc.env:PW}")), "training.steps=2", "logging.plots=false"]
    monkeypatch.setenv("PW", FIRST)
    done = [cli("-m", *keys, "seed=1", "training.stop_at_step=1", "hydra.sweep.dir=sweep", cwd=tmp_path)]
    server.password = SECOND
    done.append(cli("resume", "sweep/0", cwd=tmp_path, status=2))
    assert "a.zarr cannot be read" in done[-1].stderr
    assert "http://me:***@" in done[-1].stderr
    monkeypatch.delenv("PW")
    assert "PW is not set" in cli("resume", "sweep/0", cwd=tmp_path, status=2).stderr
    monkeypatch.setenv("PW", SECOND)
    done += [
        cli("resume", "sweep", "training.processes=2", cwd=tmp_path),
        cli("evaluate", "sweep/0", cwd=tmp_path),
    ]
    assert summary(tmp_path / "sweep/0")["status"] == "finished"
    assert_holds_no_secret(tmp_path, *done)


@pytest.mark.slow
def test_a_password_that_is_written_out_must_be_given_again(tmp_path, server):
    keys = [*weather(path := remote(server, FIRST)), "training.steps=2", *QUIET]
    done = [cli(*keys, "run_dir=run", "training.stop_at_step=1", cwd=tmp_path)]
    done.append(cli("resume", "run", cwd=tmp_path, status=2))
    assert "Give this key again" in done[-1].stderr
    done.append(cli("resume", "run", f"data.path={path}", cwd=tmp_path))
    done.append(cli("-m", *keys, "seed=1,2", cwd=tmp_path, status=2))
    assert "data.path holds a password" in done[-1].stderr
    assert_holds_no_secret(tmp_path, *done)


def guarded(run_dir, key, *keys, token="${oc.env:KEY}"):
    config = own(compose(run_dir, "training.steps=4", *keys))
    config["data"]["train"] = {"_target_": f"{HERE}.guarded_points", "api_key": key, "count": 9}
    return config | {"model": {"_target_": f"{HERE}.guarded_net", "token": token}}


def test_another_secret_is_no_other_experiment(tmp_path, monkeypatch):
    for name in ("KEY", "EXPECTED"):
        monkeypatch.setenv(name, FIRST)
    runner.run(guarded(tmp_path / "whole", "${oc.env:KEY}"))
    runner.run(guarded(tmp_path / "run", FIRST, "training.stop_at_step=2"))
    for name in ("KEY", "EXPECTED"):
        monkeypatch.setenv(name, SECOND)
    runner.run(guarded(tmp_path / "run", "${oc.env:KEY}"))
    assert_same_bits(tmp_path / "run", tmp_path / "whole")
    runner.load(tmp_path / "run", trust=True)
    monkeypatch.setenv("KEY", FIRST)
    with pytest.raises(PermissionError):
        runner.run(guarded(tmp_path / "failed", "${oc.env:KEY}"))
    assert "The key *** is refused" in summary(tmp_path / "failed")["error"]
    with pytest.raises(runner.InputError, match=r"model\.token holds a password"):
        runner.run(guarded(tmp_path / "refused", FIRST, token=f"https://me:{FIRST}@host"))
    assert_holds_no_secret(tmp_path)


def test_a_built_in_model_gets_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", FIRST)
    monkeypatch.setattr("runner.config.recipes.locate", lambda target: dict)
    assert build({"_target_": "runner.domains.language.CausalLM", "name": "a/${oc.env:HF_TOKEN}"}) == {
        "name": "a/${oc.env:HF_TOKEN}"
    }
