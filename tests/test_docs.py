import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = [page for page in PAGES if page.name != "kernels.md"]  # its blocks are files, which test_examples.py runs


def test_the_references_are_up_to_date():
    pytest.importorskip("triton")
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    for path, page in generator["PAGES"].items():
        assert page() == path.read_text(encoding="utf-8"), "run python docs/generate.py"
    assert generator["support"]() in PAGES[0].read_text(encoding="utf-8"), "copy the table that it prints"


def test_the_table_of_families_is_up_to_date(recent_transformers):
    generator = runpy.run_path(str(ROOT / "docs" / "families.py"))
    rows = generator["PAGE"].read_text(encoding="utf-8").splitlines()
    for family, name in {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "bert": "BertForMaskedLM"}.items():
        assert generator["row"](family, generator["build"](family, name)) in rows, "run python docs/families.py"


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.S))


@pytest.mark.parametrize("page", [page for page in SCRIPTS if code_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, python):
    for package in ("transformers", "peft"):
        if package in code_of(page):
            pytest.importorskip(package)
    assert python(code_of(page) + "\nprint('done')").endswith("done\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]*\w[^)#:]*)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
