"""Driving LIBERO's arm between two actions, without robosuite's look-ups at every tick."""

from __future__ import annotations

from typing import Any

import mujoco
import numpy as np


class LeanArm:
    """It stands in for robosuite 1.4's robot until the next reset. The torques are the same to
    the last bit, since robosuite's own controller computes them from the same readings.
    """

    def __init__(self, robot: Any) -> None:
        self._robot, self._controller = robot, robot.controller
        self._model, self._data = robot.sim.model._model, robot.sim.data._data
        self._hand = self._model.site(self._controller.eef_name).id
        self._positions = np.array(self._controller.qpos_index)
        self._speeds = np.array(self._controller.qvel_index)
        self._motors = np.array(robot._ref_joint_actuator_indexes)
        self._least, self._most = robot.torque_limits
        self._fingers = np.array([self._model.actuator(n).id for n in robot.gripper.actuators])
        shut, wide = self._model.actuator_ctrlrange[self._fingers].T
        self._middle, self._reach = (wide + shut) / 2, (wide - shut) / 2
        self._jacobian = np.zeros((6, self._model.nv))
        self._inertia = np.zeros((self._model.nv, self._model.nv))

    def control(self, action: np.ndarray, policy_step: bool = False) -> None:
        if policy_step:  # It sets the goal, which the step's other 24 ticks only follow.
            self._robot.control(action, policy_step)
            return
        self._read_arm()
        torques = self._controller.run_controller()
        opening = self._robot.gripper.format_action(action[self._controller.control_dim :])
        self._data.ctrl[self._motors] = np.minimum(np.maximum(torques, self._least), self._most)
        self._data.ctrl[self._fingers] = self._middle + self._reach * opening

    def _read_arm(self) -> None:
        """Each array keeps the memory order of robosuite's, which decides a product's rounding."""
        model, data, controller, speeds = self._model, self._data, self._controller, self._speeds
        moving, turning = self._jacobian[:3], self._jacobian[3:]
        mujoco.mj_jacSite(model, data, moving, turning, self._hand)
        mujoco.mj_fullM(model, self._inertia, data.qM)
        controller.ee_pos = data.site_xpos[self._hand].copy()
        controller.ee_ori_mat = data.site_xmat[self._hand].reshape(3, 3).copy()
        controller.ee_pos_vel, controller.ee_ori_vel = moving.dot(data.qvel), turning.dot(data.qvel)
        controller.joint_pos, controller.joint_vel = data.qpos[self._positions], data.qvel[speeds]
        controller.J_pos, controller.J_ori = moving[:, speeds], turning[:, speeds]
        controller.J_full = self._jacobian[:, speeds]
        controller.mass_matrix = self._inertia[speeds][:, speeds]
        controller.new_update = False
