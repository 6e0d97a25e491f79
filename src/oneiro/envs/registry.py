"""Finding a real environment by name."""

from __future__ import annotations

from oneiro.core.errors import OneiroError
from oneiro.core.factories import FACTORY_NAME
from oneiro.core.naming import require_named
from oneiro.envs.gym.kinds import find_gym
from oneiro.envs.gym.making import GYM_ID
from oneiro.envs.kind import EnvKind
from oneiro.envs.libero.kinds import find_libero, find_libero_safety
from oneiro.envs.metaworld.kinds import find_metaworld
from oneiro.envs.options import DEFAULT_OPTIONS, SimulatorOptions
from oneiro.envs.robocasa.kinds import find_robocasa
from oneiro.envs.tabletop.kinds import find_tabletop
from oneiro.wire.urls import is_url

FAMILIES = {
    "tabletop": find_tabletop,
    "metaworld": find_metaworld,
    "libero": find_libero,
    "libero-safety": find_libero_safety,
    "robocasa": find_robocasa,
}
FORMS = (
    "tabletop, tabletop/arm[/TASK], metaworld/TASK, libero/SUITE[/TASK], robocasa/TASK, "
    "libero-safety/SUITE/LEVEL[/TASK], module:factory, a Gymnasium id with its version, such as "
    "gym_pusht/PushT-v0, or the URL of an env server"
)
ENV_FLAGS = "--env for `improve`, --eval.env for `train`, or the environment of `eval`"


def find_env(name: str, options: SimulatorOptions = DEFAULT_OPTIONS) -> EnvKind:
    if is_url(name):
        require_named(name, "contact", ENV_FLAGS)
        from oneiro.envs.remote import remote_env

        return remote_env(name, options)
    if options.python:
        require_named(options.python, "run", "--python, or for `improve` as --simulator.python")
    family, *parts = name.rstrip("/").split("/")
    family = family.casefold()
    for flag, given in (("init-states", options.init_states), ("frame-size", options.frame_size)):
        if given and family not in ("libero", "libero-safety"):
            raise OneiroError(f"--{flag} is for LIBERO and LIBERO-Safety, and not for {name}.")
    if options.split and family != "robocasa":
        raise OneiroError(f"--split is for RoboCasa, and not for {name}.")
    if family in FAMILIES:
        if options.instruction:
            raise OneiroError(f"--instruction is for Gymnasium envs. {name} states its own.")
        return FAMILIES[family](parts, options)
    if FACTORY_NAME.fullmatch(name) or GYM_ID.fullmatch(name):
        require_named(name, "import", ENV_FLAGS)
        return find_gym(name, options)
    raise OneiroError(f"There is no environment '{name}'. Choose from: {FORMS}.")
