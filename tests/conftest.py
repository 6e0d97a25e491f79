import contextlib
import io
import json
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from pages import page, serve_page  # noqa: F401
from reaching import reach  # noqa: F401
from simulators import HOME, interpreter_with, libero, metaworld, robocasa_stand_in  # noqa: F401

from oneiro.cli.main import main

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

if not torch.cuda.is_available():  # Triton then runs kernels in NumPy. It reads this on import.
    os.environ["TRITON_INTERPRET"] = "1"

# A shell starts background jobs deaf to Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

GOLDEN = Path(__file__).resolve().parents[2] / "shared" / "golden"


def pytest_collection_modifyitems(items):
    """Files of mostly slow tests go first, so that no core is left alone with one at the end."""
    tests = Counter(item.path for item in items)
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path] / tests[item.path])


class Cli:
    """Runs `oneiro` in this process."""

    def call(self, *words):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                status = main([str(word) for word in words])
            except SystemExit as stop:
                status = stop.code
        self.out, self.err = out.getvalue(), err.getvalue()
        return status

    def __call__(self, *words):
        assert self.call(*words, "--json") == 0, self.err
        return json.loads(self.out)

    def refuses(self, *words):
        assert self.call(*words) not in (0, None), self.out
        assert self.out == ""
        return self.err


@pytest.fixture(scope="session")
def oneiro():
    return Cli()


@pytest.fixture(scope="module")  # Playwright's event loop would be in the way of other tests' own.
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs Playwright to drive a browser")
    names = "chromium", "chromium-browser", "google-chrome"
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on the PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found)
        yield browser
        browser.close()


@pytest.fixture(scope="session")
def golden():
    if not GOLDEN.is_dir():
        pytest.skip("needs the reference vectors in ../shared/golden")
    return GOLDEN


@pytest.fixture(scope="session")
def lerobot_python(tmp_path_factory):
    """An interpreter that has the real lerobot, and imports Oneiro from this tree."""
    if not (HOME / "lerobot/installed").is_file():
        pytest.skip("needs lerobot, which .ci/lerobot installs")
    source = Path(__file__).resolve().parents[1] / "src"
    script = tmp_path_factory.mktemp("lerobot") / "python"
    return interpreter_with(HOME / "lerobot/bin/python", source, script)


@pytest.fixture(scope="session")
def starter():
    from oneiro.workflows.demo import STARTER

    return STARTER


@pytest.fixture(scope="session")
def dots(tmp_path_factory):
    """Twenty episodes of the dot scene, with two cameras. Every other one succeeds."""
    from scenes import dot_episode, write_dataset

    episodes = [dot_episode(n, 24, success_at=15 if n % 2 else None) for n in range(20)]
    return write_dataset(tmp_path_factory.mktemp("dots") / "dataset", episodes)


@pytest.fixture(scope="session")
def dot_world(oneiro, dots, tmp_path_factory):
    """A barely trained two-camera world with its starts."""
    from scenes import TINY_WORLD

    out = tmp_path_factory.mktemp("dot_world") / "world"
    oneiro("fit", "world", dots, "--out", out, *TINY_WORLD)
    oneiro("keyframes", dots, "--out", out / "starts")
    return out


def shorten_looks(patch):
    """Each look of the demo's training plays 400 episodes, which change nothing that it learns."""
    from oneiro.config import resolve
    from oneiro.config.recipes import merged, read_recipe

    def shortened(recipe, command, *rest):
        path, table = read_recipe(recipe, command, *rest)
        return path, merged(table, {"eval": {"episodes": 8}}) if command == "train" else table

    patch.setattr(resolve, "read_recipe", shortened)


@pytest.fixture
def short_looks(monkeypatch):
    shorten_looks(monkeypatch)


@pytest.fixture(scope="session")
def short_run(oneiro, tmp_path_factory):
    """A demo of two iterations, with its evaluation and report. All workers read the same one."""
    own = tmp_path_factory.getbasetemp()
    out = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "short_run"
    with FileLock(out.with_suffix(".lock")), pytest.MonkeyPatch.context() as patch:
        if not (out / "report.html").exists():
            shorten_looks(patch)
            flags = "--iterations", 2, "--episodes", 12, "--workers", 1, "--overwrite"
            oneiro("demo", "--out", out, *flags)
    return out


@pytest.fixture(scope="session")
def folder(golden):
    return golden / "world-model"


@pytest.fixture(scope="session")
def tables(folder):
    return json.loads((folder / "tables.json").read_text())


@pytest.fixture(scope="session")
def bundle(folder, tmp_path_factory):
    from bundles import write_bundle

    return write_bundle(folder, tmp_path_factory.mktemp("bundle") / "goal")


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    """CodeWorld-Safe's three downloads at a tiny size, side by side. Never change them."""
    from codeworlds import write_downloads

    return write_downloads(tmp_path_factory.mktemp("codeworld"))


@pytest.fixture(scope="session")
def vlas(oneiro, dots, tmp_path_factory):
    """A barely cloned policy of the dot scene in each architecture."""
    pytest.importorskip("sentencepiece", reason="needs the extra `vla`")
    folder = tmp_path_factory.mktemp("vlas")
    size = "--vla-size.side", 16, "--vla-size.width", 16, "--vla-size.vision-width", 16
    for architecture in ("mini", "openvla_oft", "pi05"):
        oneiro(
            "fit", "policy", dots, "--architecture", architecture, "--out", folder / architecture,
            *size, "--vla-size.depth", 2, "--steps", 3, "--batch", 4, "--workers", 1,
        )  # fmt: skip
    return folder


@pytest.fixture
def train(dot_world, tmp_path):
    """The start of a `train` command line."""
    from scenes import make_policy

    small = "--grpo.groups", 3, "--grpo.group-size", 4, "--eval.episodes", 2
    make_policy().save(tmp_path / "policy")
    return "train", "--policy", tmp_path / "policy", "--world", dot_world, *small


@pytest.fixture
def head(monkeypatch):
    """Sets the rule from (rows, actions) to [B] success probabilities."""
    from oneiro.world_model.video.imagination import Imagination

    advance = Imagination.advance

    def install(rule):
        def ruled(self, actions, frames):
            found = advance(self, actions, frames)
            verdicts = torch.as_tensor(rule(self.rows, actions)).to(found.success)
            return found._replace(success=verdicts[:, None].expand_as(found.success))

        monkeypatch.setattr(Imagination, "advance", ruled)

    return install


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    from reaching import write_encoder

    return write_encoder(tmp_path_factory.mktemp("encoder") / "dinov2")


@pytest.fixture(scope="session")
def dinov2():
    """The folder of the real default encoder."""
    from oneiro.core.errors import OneiroError
    from oneiro.core.residual import DEFAULT_ENCODER
    from oneiro.nn.dinov2 import open_encoder

    try:
        return open_encoder(Path(DEFAULT_ENCODER)).folder
    except OneiroError:
        if os.environ.get("ONEIRO_TEST_DOWNLOADS"):
            raise
        pytest.skip(f"needs to download {DEFAULT_ENCODER}")
