"""The benchmarks' result files, and the docs that are drawn from them. Scripts run on the CPU, with mocked clocks."""

import argparse
import shutil
from functools import partial
from importlib import import_module

import draw
import measurements
import pytest
import torch

import opreg
from opreg.bench.runner import MEASURES, Row
from opreg.testing.samples import record_of

COMMITTED = measurements.FOLDER


def start(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["script.py", *arguments])
    measurements.parse_args(argparse.ArgumentParser())


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Runs under `--save`, on a card called "new". Returns a function that gives the results."""
    shutil.copytree(COMMITTED, tmp_path, dirs_exist_ok=True)
    machine = {"name": "new", "label": "new", "device": "cuda"}
    monkeypatch.setattr(measurements, "FOLDER", tmp_path)
    monkeypatch.setattr(measurements, "_is_saving", False)
    monkeypatch.setattr(measurements, "_this_machine", lambda: (machine, {"torch": "1"}))
    start(monkeypatch, "--save")
    return partial(draw.Results, tmp_path)


def undrawn(results):
    """The new card's keys whose figures no page shows."""
    marks = {key: f"987{i:06}" for i, key in enumerate(results.figures["new"])}
    results.figures["new"] = marks
    text = "".join(draw.drawn(results).values())
    return {key for key, mark in marks.items() if mark not in text}


def script(monkeypatch, name, **replaced):
    module = import_module(name)
    for attribute, value in replaced.items():
        monkeypatch.setattr(module, attribute, value)
    return module


def test_the_docs_are_up_to_date():
    for path, text in draw.drawn(draw.Results(COMMITTED)).items():
        assert path.read_text(encoding="utf-8") == text, "run python benchmarks/draw.py"


def test_the_files_name_cases_that_exist():
    keys = [key for file in draw.Results(COMMITTED).files.values() for key in file["measurements"]]
    for op, *rest in (key.split(" | ") for key in keys):
        if op in opreg.ops.__all__:
            assert rest[0] in record_of(op).benchmarks and rest[2] in MEASURES, (op, *rest)


def test_saving_replaces_a_key_and_keeps_the_rest(saved, monkeypatch, capsys):
    measurements.record("a", 16, us=1.234, MiB=3)
    measurements.record("a", 2, us=1234.5)
    monkeypatch.setattr(measurements, "_this_machine", lambda: ({"name": "new", "label": "other"}, {"torch": "2"}))
    measurements.record("a", 16, us=12.34)
    start(monkeypatch)
    measurements.record("a", 2, us=5)
    file = saved().files["new"]
    assert list(file["measurements"].items()) == [("a | 2", "1234 us"), ("a | 16", "12.3 us")]
    assert file["versions"]["torch"] == "1, 2"
    assert capsys.readouterr().out.startswith("a | 16 = 1.23 us, 3 MiB\n")


def test_only_default_settings_are_saved(monkeypatch, capsys):
    monkeypatch.setenv("OPREG_BACKEND", "torch")
    with pytest.raises(SystemExit):
        start(monkeypatch, "--save")
    assert "unset OPREG_BACKEND" in capsys.readouterr().err


def test_a_missing_figure_is_a_gap_or_an_error(saved):
    measurements.save({("a", 1, "x", "back"): {"us": 2}, ("a", 1, "y", "fore"): {"us": 3}, ("a", 2, "y", "fore"): {}})
    table = saved().table("a | {N} | {column} | {way} | us", column=["x", "y", "z"], way=["fore", "back"])
    assert table.splitlines()[2:] == ["| new | 1 | - / 2 | 3 |", "", "Not on record: z."]
    with pytest.raises(LookupError, match="has no figure"):
        saved().figure("new", "a | 2 | y | fore | us")


def test_peers(saved):
    row = Row("cross_entropy", "32000 classes", 2048, "forward", 0, 2.0, {"opreg": 4.0, "liger": 5.0}, {}, {})
    save = partial(import_module("peers").save, dtype="bfloat16")
    save(row)
    save(row._replace(times={"opreg": 3.0, "compile": 9.0, "eager": 12.0}, failures={"liger": "wrong"}))
    results = saved()
    assert "| new | 32000 classes | 2048 | 1.50 | 4.50 (compile) |" in "".join(draw.drawn(results).values())
    key = "cross_entropy | 32000 classes | bfloat16 | forward | 2048 | best peer | x_opreg"
    assert results.figure("new", key) == "3.00 (compile)"


def test_logprobs(saved, monkeypatch):
    logprobs = script(monkeypatch, "logprobs", DEVICE=torch.device("cpu"), peak_bytes=lambda *_: 0)
    monkeypatch.setattr(logprobs, "wall_times", lambda works, device: dict.fromkeys(works, 1.0))
    logprobs.report((4, 16, 32), dict.fromkeys(logprobs.CONTENDERS, opreg.ops.token_logprobs))
    assert len(saved().figures["new"]) == 7 and not undrawn(saved())


def test_pairformer(saved, monkeypatch):
    pairformer = script(monkeypatch, "pairformer", eager_time=lambda work: (1.0, 1))
    runs = dict.fromkeys(pairformer.CONTENDERS, lambda module, *inputs: inputs[0])
    script(monkeypatch, "pairformer", case=partial(pairformer.case, device="cpu"), contenders=lambda subject: runs)
    for subject in ("update", "block"):
        pairformer.report(subject, 3, runs)
    assert len(saved().figures["new"]) == 32 and not undrawn(saved())


def test_quantized(saved, monkeypatch):
    quantized = script(monkeypatch, "quantized", DEVICE="cpu", MOST_COPIES=2, device_time=lambda calls: 1.0)
    quantized.report(128, 128, tokens=(1, 32), schemes=["int4", "int8-by-int8"], contenders=["opreg"])
    assert len(saved().figures["new"]) == 8 and not undrawn(saved())


def test_experts(saved, monkeypatch):
    pytest.importorskip("transformers")
    ones, clocks = torch.ones(1), dict(device_time=lambda calls: 1.0, eager_time=lambda work: (1.0, 1))
    experts = script(monkeypatch, "experts", inputs=lambda *_: [ones] * 3, bytes_per_ms=lambda: 1e9, **clocks)
    monkeypatch.setattr(experts, "with_opreg", lambda *_: ones)
    monkeypatch.setattr(experts, "CONTENDERS", dict.fromkeys(experts.CONTENDERS, experts.with_opreg))
    for family in experts.FAMILIES:
        experts.report(family, None, experts.CONTENDERS)
    assert not undrawn(saved())


def test_models(saved, monkeypatch):
    pytest.importorskip("transformers")
    models = script(monkeypatch, "models", run_apart=lambda *_: {"step 4 x 2048": (2.0, 1.0)})
    assert [models.report("llama", models.CONTENDERS, is_shallow) for is_shallow in (False, True)] == [1, 1]
    assert undrawn(saved()) == {
        "models | llama | step 4 x 2048 | liger | x_opreg",
        "two layers | llama | step 4 x 2048 | stock | GiB",
    }


def test_generate(saved, monkeypatch):
    pytest.importorskip("transformers")
    model = torch.nn.Module()
    model.config = argparse.Namespace(model_type="llama")
    generate = script(monkeypatch, "generate", build=lambda name: model, limit=lambda _: 1.0, engine_ms=lambda *_: 1.0)
    for name in ("STOCK", "COMPILED", "PATCHED"):
        monkeypatch.setattr(generate, name, dict.fromkeys(getattr(generate, name), lambda *_: 1.0))
    generate.report("llama-1b", compiled=True, brief=False, format=None, head=False)
    assert "generate | llama-1b | bfloat16 | greedy | ms" in saved().figures["new"] and not undrawn(saved())
