"""`setup robocasa` with RoboCasa's real downloader, whose links here lead to local files."""

import json
import shlex
import shutil
import zipfile

import pytest
from simulators import HOME, ROBOSUITE_PYTHON

from oneiro.envs.installed import INSTALLATION_FILE
from oneiro.workflows import setup

# From the key of each link to where the downloader unpacks its archive, and what that holds.
ARCHIVES = {
    "textures": ("", "textures/wood.png"),
    "generative_textures": ("", "generative_textures/wall.png"),
    "fixtures_lightwheel": ("", "fixtures/sinks/model.xml"),
    "objaverse": ("objects", "objaverse/apple/model.xml"),
    "aigen_objs": ("objects", "aigen_objs/bun/model.xml"),
    "objects_lightwheel": ("objects", "lightwheel/jar/model.xml"),
}


class Download:
    """The interpreter of a `setup` whose packages are installed, and a server with no archives."""

    def __init__(self, folder, scripts):
        self.site = site = setup.Site("robocasa", setup.Monitor())
        package = site.folder / "venv/lib/python3/site-packages/robocasa"
        self.assets, self._served = package / "models/assets", folder / "box/shared/static"
        for made in (self.assets / "box_links", self.assets / "fixtures/handles", self._served):
            made.mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "scripts").mkdir()
        for name in ("download_assets_cli.py", "download_kitchen_assets.py"):
            shutil.copy(scripts / name, package / "scripts")
        links = {key: f"{folder.as_uri()}/box/s/{key}" for key in ARCHIVES}
        (self.assets / "box_links/box_links_assets.json").write_text(json.dumps(links))

        module = "-m", "robocasa.scripts.download_assets_cli"
        words = shlex.join(["env", f"PYTHONPATH={package.parent}", str(ROBOSUITE_PYTHON), *module])
        site.python.parent.mkdir()
        programs = {"python": "", "pip": "", "robocasa-download-assets": f'exec {words} "$@"'}
        for name, text in programs.items():
            site.python.with_name(name).write_text(f"#!/bin/sh\n{text}\n")
            site.python.with_name(name).chmod(0o755)

    def serve(self, *keys):
        for archive in self._served.iterdir():
            archive.unlink()
        for key in keys:
            with zipfile.ZipFile(self._served / f"{key}.zip", "w") as archive:
                archive.writestr(ARCHIVES[key][1], key)

    def fetched(self):
        """How many archives have been asked for."""
        log = (self.site.folder / setup.LOG_FILE).read_text()
        return log.count("Extracting...") + log.count("Failed to download")

    def is_whole(self):
        return all(self.assets.joinpath(*place).is_file() for place in ARCHIVES.values())


@pytest.fixture
def download(monkeypatch, tmp_path):
    if not (HOME / "robosuite/installed").is_file():
        pytest.skip("needs RoboCasa's package, which .ci/simulators installs")
    monkeypatch.setenv("ONEIRO_HOME", str(tmp_path))
    monkeypatch.delenv("ROBOCASA_ASSETS_PATH", raising=False)
    monkeypatch.setattr(setup, "_prove", lambda *_: setup.Proof("robocasa", "", "", "", {}))
    return Download(tmp_path, next(HOME.glob("robosuite/lib/*/site-packages/robocasa/scripts")))


def test_a_failed_download_is_named_and_a_retry_fetches_only_that(oneiro, download):
    failing = "fixtures_lightwheel", "aigen_objs"
    download.serve(*(key for key in ARCHIVES if key not in failing))
    assert "fetch fixtures/sinks, objects/aigen_objs into" in oneiro.refuses("setup", "robocasa")
    assert not (download.site.folder / INSTALLATION_FILE).exists()
    download.serve(*failing)
    for _ in range(2):
        oneiro("setup", "robocasa")
        assert (download.is_whole(), download.fetched()) == (True, 6 + 2)


def test_a_finished_setup_gets_the_packs_that_are_lost_or_half_unpacked(oneiro, download):
    download.serve(*ARCHIVES)
    oneiro("setup", "robocasa")
    shutil.rmtree(download.assets / "generative_textures")
    (download.assets / "objects/objaverse/apple/model.xml").unlink()
    (download.assets / "objects/objaverse.zip").touch()
    oneiro("setup", "robocasa")
    assert (download.is_whole(), download.fetched()) == (True, 6 + 2)


def test_a_copy_of_the_assets_is_checked_and_nothing_is_downloaded(oneiro, download, tmp_path):
    def add(*keys):
        for key in keys:
            (path := tmp_path.joinpath("own", *ARCHIVES[key])).parent.mkdir(parents=True)
            path.touch()

    words = "setup", "robocasa", "--assets", tmp_path / "own"
    add(*(key for key in ARCHIVES if key != "objaverse"))
    assert "lacks RoboCasa's objects/objaverse." in oneiro.refuses(*words)
    add("objaverse")
    oneiro(*words)
    oneiro("setup", "robocasa")
    record = json.loads((download.site.folder / INSTALLATION_FILE).read_text())
    assert record["environ"] == {"ROBOCASA_ASSETS_PATH": str(tmp_path / "own")}
    assert download.fetched() == 0
