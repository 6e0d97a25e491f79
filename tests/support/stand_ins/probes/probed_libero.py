"""The LIBERO adapter, with queries that look inside it and spring its traps."""

import gc
import sys

import mujoco

from oneiro.envs.libero.lookahead import in_a_fork
from oneiro.envs.libero.simulator import Libero


class ProbedLibero(Libero):
    def __init__(self, tasks, **options):
        super().__init__(tasks, **options)
        looks = "place", "both_ways", "imports", "envs_in_memory"
        for name in (*looks, "grow_old", "open_another_window", "spoil"):
            self.queries[name] = getattr(self, name)

    def place(self, name):
        return self.env.sim.data.get_body_xpos(f"{name}_main").copy()

    def both_ways(self, actions):
        """All of MuJoCo's state after robosuite's own steps, and after ours."""

        def play(step):
            for action in actions:
                step(action.astype(float))
            return self.env.sim.get_state().flatten()

        return [in_a_fork(lambda: play(self.env.step)), play(self.step)]

    def envs_in_memory(self):
        from robosuite.environments.base import MujocoEnv

        gc.unfreeze()
        count = sum(issubclass(type(one), MujocoEnv) for one in gc.get_objects())
        gc.freeze()
        return count

    def imports(self):
        return list(sys.modules), sys.modules["libero.libero"].config_file

    def grow_old(self):
        self.env.timestep = self.env.horizon

    def open_another_window(self):
        self.other = mujoco.GLContext(64, 64)
        self.other.make_current()

    def spoil(self, faults):
        """The next attempts at a layout meet these."""
        from robosuite.utils.errors import RandomizationError

        real_reset = self.env.reset

        def reset():
            fault = faults.pop(0)
            if fault == "no assets":
                self.env._arena_xml = "/nowhere/scenes/table.xml"
                real_reset()
            raise RandomizationError() if fault == "crowded" else KeyError("a fault in the task")

        self.env.reset = reset
