import ast
from pathlib import Path

import jaxba

LAYERS = ["arrays", "geometry", "solver", "models", "edges"]


def test_imports_point_only_down():
    for rank, layer in enumerate(LAYERS[1:], 1):
        for path in (Path(jaxba.__file__).parent / layer).rglob("*.py"):
            nodes = [x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Import | ast.ImportFrom)]
            names = [f"{getattr(x, 'module', '')}.{alias.name}".lstrip(".") for x in nodes for alias in x.names]
            used = {f"{name}.".split(".")[1] for name in names if name.startswith("jaxba")}
            assert used <= set(LAYERS[: rank + 1]), path


def test_no_folder_has_more_than_a_dozen_files():
    folders = {path.parent for path in Path(jaxba.__file__).parent.rglob("*.py")}
    assert [folder.name for folder in folders if len(list(folder.glob("*.py"))) > 12] == []


def test_models_never_see_a_tile():
    for path in (Path(jaxba.__file__).parent / "models").rglob("*.py"):
        assert "solver.factors" not in path.read_text(), path
