"""What LIBERO-Safety adds to LIBERO, as far as the adapter meets it. It ends `envs/__init__.py`."""

from bddl.parsing import scan_tokens
from libero.libero.envs import bddl_utils, env_wrapper
from libero.libero.envs.bddl_base_domain import TASK_MAPPING, BDDLBaseDomain

plain_parse, plain_step = bddl_utils.robosuite_parse_problem, BDDLBaseDomain.step


def parse(file):
    groups = {group[0]: group[1:] for group in scan_tokens(filename=file)[1:]}
    noise = {kind.removeprefix(":"): severity for kind, severity in groups[":noise"]}
    return plain_parse(file) | {"constraints": groups[":constraints"][0][1:], "noise": noise}


def step(self, action):
    observation, reward, done, info = plain_step(self, action)
    info["cost"] = {}
    for name, *things in () if done else self.parsed_problem["constraints"]:
        touching = name == "checkcontact" and self.check_contact(*map(self.get_object, things))
        info["cost"][name] = int(touching)
    return observation, reward, done, info


bddl_utils.robosuite_parse_problem = parse
BDDLBaseDomain.step = step
BDDLBaseDomain.noise = property(lambda self: self.parsed_problem["noise"])
env_wrapper.fog = lambda image, severity: image.point(lambda value: value // severity)
for problem in TASK_MAPPING.values():
    problem._check_success = lambda self: False
