import json
from collections import Counter
from functools import partial

import pytest
import torch

import opreg
from opreg.bench import timing
from opreg.cli import main

QUICK = ["--tokens", "3", "--measure", "forward"]


def test_report_lists_every_backend_and_op(capsys, register):
    register(opreg.ops.rotary_emb, "mine", lambda *args, **kwargs: None)
    assert main(["report"]) == 0
    words = capsys.readouterr().out.split()
    assert {"cuda", "triton", "torch", "mine", torch.__version__, *opreg.list_ops()} <= set(words)


def test_bench_prints_json(capsys):
    assert main(["bench", " Rotary_Emb", "--json", *QUICK, "--measure", "training"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [(row["op"], row["measure"]) for row in rows] == [("rotary_emb", "forward"), ("rotary_emb", "training")]
    assert all({"opreg", "torch", "eager"} <= row["times"].keys() and not row["failures"] for row in rows)
    assert rows[1]["bytes"] == 2 * rows[0]["bytes"]


def test_a_lone_baseline_is_repeated_beside_calls_at_unseen_sizes():
    calls = Counter()
    works = {"lone": [partial(calls.update, ["lone"])], "unseen": [partial(calls.update, [size]) for size in range(3)]}
    timing.wall_times(works, torch.device("cpu"), between=lambda: None)
    assert calls[0] == 1 + timing.ROUNDS and calls["lone"] > 100 * timing.ROUNDS


def test_bench_times_a_right_backend_that_differs_from_an_inexact_fallback(capsys, monkeypatch):
    def inexact(name, **arguments):
        return lambda: 1.1 * opreg.get_op(name)(**arguments)

    monkeypatch.setattr("opreg.bench.runner.plain_fallback", inexact)
    assert main(["bench", "rotary_emb", "--tokens", "2", "--measure", "forward", "--only", "opreg"]) == 0
    assert "failed" not in capsys.readouterr().out


def test_bench_does_not_time_a_wrong_backend(capsys, register):
    register(opreg.ops.rotary_emb, "wrong", lambda x, *args, **kwargs: x.clone())
    assert main(["bench", "rotary_emb", *QUICK]) == 1
    assert "wrong failed: ValueError: a result is off" in capsys.readouterr().out


def test_bench_says_why_a_backend_declines_and_succeeds(capsys, register):
    def supports(x, *args, **kwargs):
        return None if x.shape[-2] == 2 else "it takes only two tokens"

    register(opreg.ops.rotary_emb, "picky", opreg.get_op("rotary_emb", backend="torch"), supports=supports)
    assert main(["bench", "rotary_emb", "--only", "picky", *QUICK]) == 0
    output = capsys.readouterr().out
    assert "picky declined: it takes only two tokens" in output
    assert output.count("declined") == 2 and "failed" not in output

    # "unseen" starts at two tokens, whose call is accepted, and goes on to other sizes.
    measures = ["--measure", "forward", "--measure", "unseen"]
    assert main(["bench", "rotary_emb", "--only", "picky", "--json", "--tokens", "2", *measures]) == 0
    forward, unseen = json.loads(capsys.readouterr().out)["results"]
    assert (list(forward["times"]), forward["declined"]) == (["picky"], {})
    assert (unseen["times"], unseen["failures"], unseen["declined"]) == ({}, {}, {"picky": "it takes only two tokens"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bench", "rotary[/bold]"], "unknown op 'rotary[/bold]'"),
        (["bench", "--tokens", "0"], "positive whole number"),
        (["bench", "--only", "eagre"], "Did you mean 'eager'"),
        ([], "COMMAND"),
    ],
)
def test_bad_input_exits_with_a_message(capsys, words, message):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    assert stopped.value.code == 2
    assert message in capsys.readouterr().err


def test_python_dash_m(python):
    code = "import runpy, sys; sys.argv[1:] = ['report']; runpy.run_module('opreg', run_name='__main__')"
    assert "Did you mean 'torch'" in python(code, check=False, OPREG_BACKEND="troch")
