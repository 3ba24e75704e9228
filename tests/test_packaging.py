"""What an installed copy gets."""

import graphlib
import re
import zipfile
from pathlib import Path

import grimp
from hatchling.build import build_wheel

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_every_file_of_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        shipped = set(wheel.namelist())
    files = [path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.relative_to(ROOT / "src").as_posix() for path in files} <= shipped
    assert {".ll", ".c", ".h", ".gz", ".typed"} <= {path.suffix for path in files}


def test_no_advice_installs_tilegrad_by_name():
    """It is not on PyPI, so the name could fetch a stranger's package."""
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("src/**/*.py")]
    files += [*ROOT.glob("examples/*.py"), *ROOT.glob("benchmarks/*.py")]
    by_name = re.compile(r"(pip install( -\S+)* \W?tilegrad|tilegrad\[)(?!.* @ )")
    assert [path.name for path in files if by_name.search(path.read_text("utf-8"))] == []


def test_no_files_import_each_other_even_for_type_checking():
    graph = grimp.build_graph("tilegrad", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # A cycle raises.
    assert order.index("tilegrad._graph.node") < order.index("tilegrad._tensor.tensor")
