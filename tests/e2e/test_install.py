import re
import subprocess

import pytest

from tests.support.commands import BIN, ROOT

PYPROJECT = (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("program", ["salt-client", "salt-server"])
def test_version_is_the_projects(program):
    version = re.search(r'^version = "(.+)"', PYPROJECT, re.MULTILINE)[1]
    assert subprocess.check_output([BIN / program, "--version"], text=True) == f"{program} {version}\n"


def test_image_uses_the_projects_python():
    python_version = (ROOT / ".python-version").read_text().strip()
    assert (ROOT / "Dockerfile").read_text().startswith(f"FROM python:{python_version}-")
