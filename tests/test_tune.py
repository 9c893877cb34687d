"""`opreg tune`, and the profile that it writes."""

import json
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import opreg
from opreg import ops
from opreg.cli import main

VERSION_1 = Path(__file__).parent / "data" / "profile-1.json"


@pytest.fixture
def mine(register):
    register(ops.rms_norm, "mine", lambda x, weight, eps, **options: F.rms_norm(x, x.shape[-1:], weight, eps))
    register(ops.matmul, "mine", lambda a, b, out: a @ b)


@pytest.fixture
def use(tmp_path, set_variable):
    """Make a profile of these bytes, or of version 1 with one text replaced, the one in force."""

    def use(old=b"", new=b"", data=None):
        path = tmp_path / "my profile.json"
        path.write_bytes(VERSION_1.read_bytes().replace(old, new) if data is None else data)
        set_variable("OPREG_PROFILE", str(path))

    return use


def chosen(op, *shapes):
    return op.explain(*map(torch.ones, shapes)).backend


def test_a_version_1_profile_decides(mine, use):
    use()
    assert [chosen(ops.rms_norm, shape) for shape in ((8,), (1, 8), (999, 3, 8), (8, 9))] == ["mine"] * 3 + ["torch"]
    assert [chosen(ops.matmul, (rows, 3), (3, 4)) for rows in (2, 5)] == ["mine", "torch"]
    x = torch.ones(2, 8)
    assert "OPREG_PROFILE" in str(ops.rms_norm.explain(x))
    with opreg.trace() as seen:
        ops.rms_norm(x)
        with opreg.use_backend("torch"):
            ops.rms_norm(x)
            assert "OPREG_PROFILE" not in str(ops.rms_norm.explain(x))
    assert seen.counts == {("rms_norm", "mine"): 1, ("rms_norm", "torch"): 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_an_editor_may_save_it(encoding, mine, use):
    use(data=VERSION_1.read_text().replace("\n", "\r\n").replace('"rms_norm"', '" RMS_Norm"').encode(encoding))
    assert chosen(ops.rms_norm, (2, 8)) == "mine"


def test_one_from_another_gpu_is_ignored_with_one_warning(mine, use, device):
    use(b'"CPU"', b'"NVIDIA A10"')
    with pytest.warns(opreg.ProfileWarning, match="tuned on NVIDIA A10") as warned:
        backends = {ops.rms_norm.explain(torch.ones(n, 8, device=device)).backend for n in (1, 2)}
    assert len(warned) == 1 and "mine" not in backends


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"rms_norm"', b'"rms_nrom"', "entry 2.*Did you mean 'rms_norm'"),
        (b'8, "backend": "mine"', b'8, "backend": "cuad"', "entry 2.*Did you mean 'cuda'"),
        (b'8, "backend": "mine"', b'8, "backend": 3', "entry 2.*names are strings"),
        (b'"rms_norm"', b'"softmax"', "entry 2.*softmax has no mine kernel"),
        (b'"width": 8', b'"width": "8"', "entry 2.*whole number"),
        (b'"width": 8', b'"shapes": [[2, 8]], "training": false', "entry 2.*has the fields"),
        (b"[[2, 3], [3, 4]]", b"[2, 3]", "entry 1.*lists of whole numbers"),
        (b'"float32"', b'"load"', "entry 1.*dtype"),
        (
            b'"choices": [',
            b'"choices": [{"op": "rms_norm", "dtype": "float", "width": 8, "backend": "torch"},',
            "entry 3.*earlier",
        ),
        (b'"choices": [', b'"choices": [null,', "entry 1, null"),
        (b'"format": 1', b'"format": 2', "format 2"),
        (b'"format": 1', b'"format": true', 'no "format"'),
        (b"]\n}", b"", "line 9"),
        (b'"CPU"', b"[" * 100_000, "while decoding a JSON array"),
        (b'"CPU"', b'"CPU"' + b" " * 10**7, "larger than 10 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_profile_is_refused(old, new, message, mine, use):
    use(old, new)
    with pytest.raises(ValueError, match=rf"my profile\.json cannot be used.*{message}"):
        ops.gelu_new(torch.ones(3))


def test_report_shows_the_profile(mine, use, capsys):
    use()
    assert main(["report"]) == 0 and "has 2 choices for CPU" in capsys.readouterr().out


def test_a_missing_profile_is_an_error(set_variable, tmp_path):
    set_variable("OPREG_PROFILE", str(tmp_path / "none.json"))
    with pytest.raises(ValueError, match=r"none\.json cannot be used.*No such file"):
        ops.gelu_new(torch.ones(3))


def test_tune_finds_the_fastest_right_backend(define, tmp_path, set_variable, capsys):
    def doubled(slow):
        return lambda x: (time.sleep(3e-4) if slow(x) else None, 2 * x)[1]

    op = define(doubled(lambda x: True), sharding=opreg.sharding.rowwise)
    op.register("few")(doubled(lambda x: len(x) > 1))
    op.register("many")(doubled(lambda x: len(x) == 1))
    op.register("wrong")(lambda x: 3 * x)
    script, output = tmp_path / "script.py", tmp_path / "profile.json"
    script.write_text(
        "import sys, torch, opreg\nassert __name__ == '__main__' and sys.argv[2] == '-o'\n"
        "op = opreg.get_op(sys.argv[1])\n"
        "for shape in [(1, 4)] * 9 + [(50, 4), (1, 6)] + [(50, 6)] * 9: op(torch.ones(shape))\n"
        "opreg.ops.rms_norm(torch.ones(2, 4, requires_grad=True))\nsys.exit(0)"
    )
    set_variable("OPREG_PROFILE", str(output))
    assert main(["tune", "-o", str(output), "--", str(script), op.name, "-o"]) == 0
    assert "wrong is left out" in capsys.readouterr().err
    assert len(json.loads(output.read_text())["choices"]) == 3 and len(list(tmp_path.iterdir())) == 2
    set_variable("OPREG_PROFILE", str(output))
    # One backend for a width, whatever the number of rows.
    assert [chosen(op, shape) for shape in ((1, 4), (50, 4), (1, 6), (50, 6))] == ["few", "few", "many", "many"]


def test_tune_on_a_gpu(gpu, tmp_path, set_variable):
    script, output = tmp_path / "script.py", tmp_path / "profile.json"
    script.write_text(
        "import torch, opreg\nx = torch.randn(4, 7, 64, device='cuda', dtype=torch.bfloat16, requires_grad=True)\n"
        "y = opreg.ops.matmul(opreg.ops.rms_norm(x), x.mT)\nopreg.ops.cross_entropy(y, y.argmax(-1)).backward()"
    )
    assert main(["tune", "-o", str(output), "--", str(script)]) == 0
    choices = {entry["op"]: entry for entry in json.loads(output.read_text())["choices"]}
    assert choices["rms_norm"]["microseconds"].keys() == {"auto", "cuda", "triton", "torch"}
    assert choices["rms_norm"]["backend"] != "torch" and choices["cross_entropy"]["training"]
    set_variable("OPREG_PROFILE", str(output))
    why = ops.rms_norm.explain(torch.ones(9, 64, device=gpu, dtype=torch.bfloat16))
    assert why.backend == choices["rms_norm"]["backend"] and "OPREG_PROFILE" in why.note


@pytest.mark.parametrize("code", ["raise ValueError('mine')", "raise SystemExit(3)", "pass"])
def test_a_failed_run_leaves_the_old_profile(code, tmp_path, capsys):
    (script := tmp_path / "script.py").write_text(code)
    (output := tmp_path / "profile.json").write_text("old")
    assert main(["tune", "-o", str(output), "--", str(script)]) == 1
    assert output.read_text() == "old" and "no profile was written" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    "words", [["p.json"], ["p.json", "--", "python", __file__], ["no/p.json", __file__], [__file__] * 2]
)
def test_bad_commands_are_refused_before_the_script_runs(words, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["tune", "-o", *words])
    assert stopped.value.code == 2 and "opreg: " in capsys.readouterr().err
