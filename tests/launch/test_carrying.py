import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from apex.envs.isolation import CodeBundle, import_user_code
from apex.launch import carrying
from apex.launch.carrying import CarriedCode


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder of the user's, from which a module has been imported."""
    files = {
        "carried_sim.py": "import carried_package\n",
        "carried_package/__init__.py": "",
        "carried_package/lazy.py": "",
        "assets/robot.xml": "<robot/>",
        "assets/.token": "secret",
        "runs/old/run.json": "{}",
        "venv/pyvenv.cfg": "",
    }
    folder = tmp_path / "project"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    import_user_code(["carried_sim.py"])
    modules = {name: sys.modules[name] for name in ("carried_sim", "carried_package", "json", "numpy", "apex")}
    monkeypatch.setattr(carrying, "sys", SimpleNamespace(modules=modules, path=sys.path))  # Without the tests' own.
    yield folder
    del sys.modules["carried_sim"], sys.modules["carried_package"]


def names(paths, project):
    return {str(path.relative_to(project)) for path in paths}


def test_a_modules_folder_goes_whole_but_for_hidden_files_runs_and_installations(project):
    carried = CarriedCode.pack(CodeBundle(("carried_sim.py",)))
    modules = {"carried_sim.py", "carried_package/__init__.py", "carried_package/lazy.py"}
    assert names(carried.files, project) == {*modules, "assets/robot.xml"}
    assert names(carried.links, project) >= {"assets/.token", "runs/old", "venv"}


def test_a_run_without_code_of_its_own_carries_nothing(project):
    assert not CarriedCode.pack(CodeBundle()).files


def test_the_copy_is_what_is_imported_and_a_program_in_it_can_run(project, tmp_path):
    (project / "assets" / "robot.xml").chmod(0o755)
    carried = CarriedCode.pack(CodeBundle(("carried_sim.py", f"{project}/carried_package", "installed")))
    shutil.rmtree(project / "assets")
    code = carried.unpack(tmp_path / "host")
    copy = carried.locate(tmp_path / "host", project)
    assert code.imports == (f"{copy}/carried_sim.py", f"{copy}/carried_package", "installed")
    assert str(copy) in code.path and os.access(copy / "assets" / "robot.xml", os.X_OK)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_folder_keeps_its_place_before_or_after_the_installed_packages(project, tmp_path, is_first):
    if is_first:
        sys.path.insert(0, "")
    carried = CarriedCode.pack(CodeBundle(("carried_sim",)))
    path = carried.unpack(tmp_path / "host").path
    installed = next(index for index, entry in enumerate(path) if "site-packages" in entry)
    assert (path.index(str(carried.locate(tmp_path / "host", project))) < installed) == is_first


def test_what_is_too_large_is_named_and_found_where_the_file_system_is_shared(project, tmp_path, caplog):
    with (project / "assets" / "terrain.bin").open("wb") as file:
        file.truncate(carrying._MAX_BYTES)
    carried = CarriedCode.pack(CodeBundle(("carried_sim.py",)))
    assert f"{project / 'assets'} is too large to carry" in caplog.text
    assert "carried_package/lazy.py" in names(carried.files, project)
    carried.unpack(tmp_path / "host")
    assert (carried.locate(tmp_path / "host", project) / "assets").readlink() == project / "assets"
