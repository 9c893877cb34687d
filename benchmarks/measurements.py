"""The files in results/, one for each machine, and the `--save` option by which every script writes them.

A file has the sections [machine], [versions] and [measurements]. A measurement is one line: a key whose parts are
joined by bars, and then figures with their units.

    pairformer | update | 768 | forward | opreg = 688 us, 576 MiB

`x_baseline` and `x_opreg` are a time as a multiple of the baseline's and of opreg's, in the same run.
"""

import os
import platform
import re
from configparser import ConfigParser
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.utils import canonicalize_version

import opreg

FOLDER = Path(__file__).with_name("results")
PACKAGES = (
    "torch", "triton", "transformers", "liger-kernel", "flashinfer-python", "vllm", "cuequivariance-torch", "trifast",
    "gemlite", "trl", "verl",
)  # fmt: skip

_is_saving = False


def parse_args(parser):
    """The options of a script, which gain `--save`."""
    global _is_saving
    parser.add_argument("--save", action="store_true", help="write the figures to this machine's file in results/")
    options = parser.parse_args()
    if options.save and (variables := [name for name in os.environ if name.startswith("OPREG_")]):
        parser.error(f"saved figures are of the default settings: unset {', '.join(variables)}, or drop --save")
    _is_saving = options.save
    return options


def record(*key, **figures):
    """Prints a measurement as its line in the file, and saves it. Each keyword is a unit."""
    print("{} = {}".format(*_entry(key, figures)), flush=True)
    save({key: figures})


def save(measurements):
    """Under `--save`, replaces the figures of these keys at once, so that a run that is cut short keeps what it has.

    A key with no figures is removed.
    """
    if not _is_saving:
        return
    machine, versions = _this_machine()
    path = FOLDER / (re.sub(r"\W+", "-", machine["name"].lower()).strip("-") + ".ini")
    with FileLock(path.with_suffix(".lock")):
        file = read(path)
        file["machine"] = machine | dict(file["machine"])
        for package, version in versions.items():  # older measurements may remain, and so does their version
            earlier = file["versions"].get(package, version).split(", ")
            file["versions"][package] = ", ".join(dict.fromkeys([*earlier, version]))
        entries = dict(file["measurements"]) | dict(_entry(*item) for item in measurements.items())
        file["measurements"] = {key: entries[key] for key in sorted(entries, key=natural_order) if entries[key]}
        with path.with_suffix(".new").open("w", encoding="utf-8") as stream:
            file.write(stream)
        path.with_suffix(".new").replace(path)


def read(path):
    """A machine's file, with empty sections if there is none."""
    file = ConfigParser(delimiters=["="], interpolation=None)
    file.optionxform = str
    file.read_dict({"machine": {}, "versions": {}, "measurements": {}})
    file.read(path, encoding="utf-8")
    return file


def natural_order(text):
    """A sort key that compares runs of digits as numbers."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]


@contextmanager
def attempt(contender):
    """Prints a peer's failure and goes on, so that it does not cost the others their figures."""
    try:
        yield
    except Exception as error:
        if contender == "opreg":
            raise
        print(f"# {contender} failed: {type(error).__name__}: {str(error)[:200]}", flush=True)


def _entry(key, figures):
    def rounded(value):
        return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}" if isinstance(value, float) else value

    return " | ".join(map(str, key)), ", ".join(f"{rounded(value)} {unit}" for unit, value in figures.items())


@cache
def _this_machine():
    accelerator, versions = opreg.get_accelerator(), {}
    name = accelerator.name
    if accelerator.device.type == "cpu":
        name = platform.processor() or name
        with suppress(OSError, TypeError):  # only Linux on x86 has this line
            name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))[1]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = canonicalize_version(metadata.version(package).partition("+")[0])
    return {"name": name, "label": name, "device": accelerator.device.type}, versions
