"""`setup`: a simulator's own interpreter, its assets, and one frame to prove them."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from oneiro import envs
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, staged_folder, write_bytes, write_document
from oneiro.core.interfaces import Scene
from oneiro.core.monitor import Monitor
from oneiro.data.media import encode_png
from oneiro.envs.installed import (
    INSTALLATION_FILE,
    OUR_PATHS,
    Installation,
    interpreter_in,
    simulator_folder,
)
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.registry import find_env
from oneiro.envs.robocasa import assets as robocasa

PINS = Path(envs.__file__).with_name("pins")
FRAME_FILE, LOG_FILE = "frame.png", "setup.log"
SHOWN_LINES = 8
# The first start compiles Python and Numba code, on whatever the machine is.
FIRST_START_TIMEOUT = 120.0
LIBERO_ASSETS = "lerobot/libero-assets"
SAFETY_ASSETS = "LIBERO-Safety/libero_safety_assets"
SAFETY_SOURCE = "https://github.com/LIBERO-SAFETY/LIBERO-Safety.git"
SAFETY_COMMIT = "19ec8df23eedfbb9265bafd3e56495fcebfcfcd0"
SAFETY_ROBOSUITE = "third_party/robosuite-1.4"


@dataclass(frozen=True)
class Proof:
    simulator: str
    python: str
    env: str
    frame: str
    versions: dict[str, str]


class Site:
    """A simulator's folder while it is being built. Every step can be run again."""

    def __init__(self, simulator: str, monitor: Monitor) -> None:
        self.simulator, self.monitor = simulator, monitor
        self.folder = simulator_folder(simulator)
        self.python = interpreter_in(self.folder)

    def run(self, doing: str, *command: object) -> str:
        self.monitor.info(f"{doing}…")
        environ = {name: value for name, value in os.environ.items() if name not in OUR_PATHS}
        try:
            done = subprocess.run(
                list(map(str, command)), env=environ, text=True, errors="replace", check=False,
                stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            )  # fmt: skip
        except OSError as error:
            raise OneiroError(
                f"{doing} needs {command[0]}, which cannot be run ({error.strerror}). Install it."
            ) from None
        with (log := self.folder / LOG_FILE).open("a") as file:
            file.write(f"# {doing}\n{done.stdout}\n")
        if done.returncode:
            last = "\n    ".join(done.stdout.strip().splitlines()[-SHOWN_LINES:])
            raise OneiroError(
                f"{doing} failed. Check the network and free space, or pass another --python, and "
                f"run this again. The end of {log}:\n    {last}"
            )
        return done.stdout

    def pip(self, doing: str, *arguments: object) -> None:
        quiet = "--disable-pip-version-check", "--no-compile"  # Most files are never imported.
        self.run(doing, self.python, "-m", "pip", "install", *quiet, *arguments)

    def install_pins(self, *flags: str) -> None:
        self.pip("Installing the pinned packages", *flags, "-r", PINS / f"{self.simulator}.txt")

    @property
    def packages(self) -> Path:
        return next(self.folder.glob("venv/lib/python*/site-packages"))

    def download(self, dataset: str) -> Path:
        from huggingface_hub import snapshot_download

        self.monitor.info(f"Downloading {dataset}…")
        try:
            place = self.folder / "download"
            return Path(snapshot_download(dataset, repo_type="dataset", local_dir=place))
        except Exception as error:  # Its errors come from whichever HTTP library it uses.
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise OneiroError(
                f"The assets could not be downloaded from the Hugging Face dataset {dataset} "
                f"({reason:.200}). Check the network, or pass a copy of them as --assets DIR."
            ) from None


def _build_libero(site: Site, assets: Path | None) -> dict[str, str]:
    site.install_pins("--no-deps")
    link = site.packages / "libero" / "libero" / "assets"
    if assets or not link.exists():
        _link(link, assets or _assets_in(site.download(LIBERO_ASSETS), "libero"))
    return {}


def _build_libero_safety(site: Site, assets: Path | None) -> dict[str, str]:
    site.install_pins()
    source = site.folder / "source"
    git = "git", "-C", source
    site.run("Preparing for the benchmark's source", "git", "init", source)
    site.run("Fetching it", *git, "fetch", "--depth", 1, SAFETY_SOURCE, SAFETY_COMMIT)
    site.run("Checking it out", *git, "checkout", "--force", SAFETY_COMMIT)
    site.run("Fetching its submodules", *git, "submodule", "update", "--init", "--recursive")
    site.pip("Installing its robosuite", "--no-deps", "-e", source / SAFETY_ROBOSUITE)
    (site.packages / "libero-safety.pth").write_text(f"{source}\n")
    link = source / "libero" / "libero" / "assets"
    if assets is None and not (link / MARKS["libero-safety"]).is_dir():
        packed, unpacked = site.download(SAFETY_ASSETS) / "assets.zip", site.folder / "assets"
        try:
            with zipfile.ZipFile(packed) as archive, staged_folder(unpacked) as aside:
                archive.extractall(aside)
        except zipfile.BadZipFile:
            raise OneiroError(f"{packed} is damaged. Remove it, and run this again.") from None
        assets = _assets_in(unpacked, "libero-safety")
    if assets:
        _link(link, assets)
    return {}


def _build_robocasa(site: Site, assets: Path | None) -> dict[str, str]:
    site.install_pins()
    if assets:
        return {robocasa.ASSETS_VARIABLE: str(assets)}
    _fetch_robocasa_assets(site)
    return {}


def _fetch_robocasa_assets(site: Site) -> None:
    """Its downloader exits with 0 even where a download failed, so the files decide."""
    packaged = site.packages / "robocasa/models/assets"
    folder = Path(os.environ.get(robocasa.ASSETS_VARIABLE) or packaged)
    if packs := robocasa.packs_to_fetch(folder):
        site.run(
            f"Downloading {len(packs)} of the {len(robocasa.PACKS)} packs of assets (10 GB in all)",
            site.python.with_name("robocasa-download-assets"),
            "--yes", "--no-macros", "--type", *packs,
        )  # fmt: skip
    if packs := robocasa.packs_to_fetch(folder):
        raise OneiroError(
            f"RoboCasa's downloader failed to fetch {_folders_of(packs)} "
            f"into {folder}; see {site.folder / LOG_FILE}. Check the network and free space, and "
            "run this again to fetch only those. Or pass a copy of the assets as --assets DIR."
        )


def _folders_of(packs: list[str]) -> str:
    return ", ".join(robocasa.MARKS[pack] for pack in packs)


def _build_metaworld(site: Site, assets: Path | None) -> dict[str, str]:
    site.install_pins("--no-deps")
    return {}


# Each returns the environment variables that its simulator needs.
BUILDERS: dict[str, Callable[[Site, Path | None], dict[str, str]]] = {
    "metaworld": _build_metaworld,
    "libero": _build_libero,
    "robocasa": _build_robocasa,
    "libero-safety": _build_libero_safety,
}
PROVING_ENVS = {
    "metaworld": "metaworld/box-close",
    "libero": "libero/object/0",
    "robocasa": "robocasa/OpenDrawer",
    "libero-safety": "libero-safety/obstacle_avoidance/0/0",
}
# A folder that each one's assets are known by.
MARKS = {"libero": "scenes", "robocasa": "fixtures", "libero-safety": "scenes"}


def set_up(
    simulator: str,
    assets: Path | None,
    base: Path | None,
    cuda_device: int | None,
    overwrite: bool,
    monitor: Monitor,
) -> Proof:
    """An interrupted setup goes on, and a finished one is only proven again."""
    if assets and simulator not in MARKS:
        raise OneiroError(f"The package of {simulator} holds its assets. Leave out --assets.")
    assets = assets and _assets_in(Path(os.path.expanduser(assets)).absolute(), simulator)
    if assets and simulator == "robocasa" and (packs := robocasa.missing_packs(assets)):
        raise OneiroError(
            f"{assets} lacks RoboCasa's {_folders_of(packs)}. Complete that copy, or leave out "
            "--assets to download them all."
        )
    options = SimulatorOptions(cuda_device=cuda_device, simulator_timeout=FIRST_START_TIMEOUT)
    site = Site(simulator, monitor)
    record = site.folder / INSTALLATION_FILE
    site.folder.mkdir(parents=True, exist_ok=True)
    if overwrite:  # Assets that were downloaded beside the interpreter stay.
        record.unlink(missing_ok=True)
        shutil.rmtree(site.folder / "venv", ignore_errors=True)
    elif base and site.python.exists() and not _is_made_from(site.python, base):
        raise OneiroError(f"{site.folder} was built from another Python. Pass --overwrite.")
    if record.is_file() and site.python.exists() and not assets:
        if simulator == "robocasa" and not read_document(record, "simulator", Installation).environ:
            _fetch_robocasa_assets(site)  # One frame needs too few of them to prove them all.
        return _prove(site, options)

    if not site.python.with_name("pip").exists() or not site.python.exists():
        venv = site.folder / "venv"
        site.run("Making the interpreter", base or sys.executable, "-m", "venv", "--clear", venv)
    write_document(record, "simulator", Installation(BUILDERS[simulator](site, assets)))
    try:
        return _prove(site, options)
    except BaseException:
        record.unlink()
        raise


def _is_made_from(python: Path, base: Path) -> bool:
    return python.resolve() == Path(shutil.which(base) or base).resolve()


def _prove(site: Site, options: SimulatorOptions) -> Proof:
    site.monitor.info("Rendering one frame…")
    kind = find_env(PROVING_ENVS[site.simulator], options)
    site.monitor.warn_each(kind.warnings)
    with closing(kind.open()) as simulator:
        frame = simulator.reset(Scene(0, 0), kind.spec.cameras[:1]).frames[0, 0]
    write_bytes(path := site.folder / FRAME_FILE, encode_png(frame))
    if (frame == frame[0, 0]).all():
        raise OneiroError(f"{path} came out blank. Try MUJOCO_GL=osmesa, or another --cuda-device.")
    return Proof(site.simulator, str(site.python), kind.name, str(path), kind.versions)


def _assets_in(folder: Path, simulator: str) -> Path:
    for candidate in (folder, folder / "assets"):
        if (candidate / MARKS[simulator]).is_dir():
            return candidate
    raise OneiroError(
        f"{folder} does not hold the assets of {simulator}: it has no folder {MARKS[simulator]}. "
        "Check --assets."
    )


def _link(link: Path, target: Path) -> None:
    if link.resolve() == target.resolve():
        return
    if link.is_dir() and not link.is_symlink():
        link.rename(link.with_name(f"{link.name}.shipped"))
    link.unlink(missing_ok=True)
    link.symlink_to(target.resolve())
