"""Two of RoboCasa's tasks, played by robosuite's `Lift`, for machines without its assets."""

import importlib
import os

import numpy as np

# Importing robosuite may start another Python, which would come here too, and so on without end.
del os.environ["PYTHONPATH"]
importlib.import_module("robocasa")  # Its own classes are registered first, and then replaced.
Lift = importlib.import_module("robosuite.environments.manipulation.lift").Lift

SIDE_CAMERAS = {"robot0_agentview_left": -0.3, "robot0_agentview_right": 0.3}


class OpenDrawer(Lift):
    lift_needed = 0.04

    def __init__(
        self, obj_instance_split, layout_ids=None, style_ids=None, layout_and_style_ids=None, **rest
    ):
        self.kitchens = {"objects": obj_instance_split, "layouts": layout_ids, "styles": style_ids}
        self.kitchens["pairs"] = layout_and_style_ids
        super().__init__(**rest)

    def _load_model(self):
        self.placement_initializer = None  # A kitchen's samplers take the present generator too.
        super()._load_model()
        self.objects = {"cube": self.cube}
        front = self.model.worldbody.find("camera[@name='agentview']")
        for name, offset in SIDE_CAMERAS.items():
            place = {"name": name, "pos": f"0.9 {offset} 1.6"}
            self.model.worldbody.append(front.makeelement("camera", front.attrib | place))

    def get_ep_meta(self):
        said = f"lift the cube, as {type(self).__name__}"
        return {"lang": said, "size": np.array(self.cube.size)} | self.kitchens

    def cube_height(self):
        return self.sim.data.body_xpos[self.cube_body_id][2] - self.table_offset[2]

    def _check_success(self):
        height = self.cube_height()
        lifted = height > self.lift_needed
        return lifted


class CloseFridge(OpenDrawer):
    pass
