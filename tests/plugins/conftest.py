import sys

import pytest

from stellarlsu.plugins import registry


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Return a function that adds a module and its entry points to sys.path, as pip would."""
    module_names = []

    def install(name, entry_points, code=""):
        metadata = tmp_path / name / f"{name}-1.2.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "entry_points.txt").write_text(entry_points)
        (tmp_path / name / f"{name}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path / name)
        module_names.append(name)

        def uninstall():
            sys.path.remove(str(tmp_path / name))
            sys.modules.pop(name, None)

        return uninstall

    yield install
    for name in module_names:
        sys.modules.pop(name, None)
    registry._scan_path.cache_clear()
