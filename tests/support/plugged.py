"""The plug-in of docs/plugins.md, as it is written there."""

import re
import sys

import pytest
from places import ROOT

PAGE = (ROOT / "docs/plugins.md").read_text()
EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0]


@pytest.fixture
def reacher(tmp_path, monkeypatch):
    """Writes it to the current folder, with each old text replaced by a new one."""

    def write(changes=()):
        text = EXAMPLE
        for old, new in dict(changes).items():
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "reacher.py").write_text(text)
        sys.modules.pop("reacher", None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write()
    yield write
    sys.modules.pop("reacher", None)
