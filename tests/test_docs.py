import inspect
import re
import runpy
from pathlib import Path

import pytest

import jaxba

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, marks=[pytest.mark.slow] * (x != PAGES[0])) for x in filter(examples, PAGES)],
    ids=lambda page: page.name,
)
def test_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        if "import torch" in example:
            pytest.importorskip("torch", reason='PyTorch is absent: pip install ".[torch]"')
        exec(example, names)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], page.name


def public_things():
    for name in jaxba.__all__:
        thing = getattr(jaxba, name)
        yield name, thing
        if inspect.ismodule(thing):
            own = {key: x for key, x in vars(thing).items() if getattr(x, "__module__", "") == thing.__name__}
            yield from (
                (f"{name}.{key}", getattr(thing, key)) for key in getattr(thing, "__all__", own) if key[0] != "_"
            )


def test_public_names_have_docstrings():
    callables = [(name, x) for name, x in public_things() if inspect.isclass(x) or inspect.isfunction(x)]
    assert len(callables) > 70
    assert [name for name, x in callables if not x.__doc__ or x.__doc__.startswith(f"{x.__name__}(")] == []


def test_the_reference_is_that_of_the_docstrings():
    pytest.importorskip("torch", reason='PyTorch is absent: pip install ".[torch]"')
    page = runpy.run_path(str(ROOT / "docs/api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text() == page, "run python docs/api.py"


def test_the_architecture_page_names_files_that_exist():
    files = [path.as_posix() + "/" * path.is_dir() for top in ("jaxba", "tests") for path in (ROOT / top).rglob("*")]
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text()):
        assert name == "jaxba/" or any(file.endswith(f"/{name}") for file in files), name
