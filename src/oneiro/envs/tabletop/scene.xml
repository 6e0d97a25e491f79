<!-- Lengths are in metres. x points to the front camera's right, y away from it, z up. -->
<mujoco model="tabletop">
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <default>
    <geom solref="0.01 1"/>
    <default class="picture"><geom contype="0" conaffinity="0" mass="0"/></default>
    <default class="finger">
      <geom type="box" size="0.005 0.011 0.027" pos="0 0 0.015" mass="0.05" friction="1.2 0.01 0.001"
            condim="4" rgba="0.13 0.36 0.92 1"/>
      <joint type="slide" range="0 0.036" damping="2" armature="0.1"/>
    </default>
  </default>
  <worldbody>
    <camera name="front" pos="0 -0.47 0.66" xyaxes="1 0 0 0 0.7986 0.6018" fovy="28"/>
    <geom name="table" type="plane" size="0 0 1" friction="0.6" rgba="0.90 0.85 0.76 1"/>
    <body name="pad" mocap="true">
      <geom class="picture" type="cylinder" size="0.04 0.0005" rgba="0.16 0.70 0.36 1"/>
    </body>
    <!-- Stands in for the gripper's shadow, which shows its height from a single camera. -->
    <body name="shadow" mocap="true">
      <geom class="picture" type="cylinder" size="0.013 0.001" rgba="0.30 0.28 0.27 1"/>
    </body>
    <body name="vase">
      <joint name="vase_x" type="slide" axis="1 0 0" frictionloss="0.4" damping="2"/>
      <joint name="vase_y" type="slide" axis="0 1 0" frictionloss="0.4" damping="2"/>
      <geom name="vase" type="cylinder" size="0.017 0.024" pos="0 0 0.026" mass="0.08"
            friction="0.3" rgba="0.98 0.72 0.08 1"/>
    </body>
    <body name="cube">
      <freejoint name="cube"/>
      <geom name="cube" type="box" size="0.02 0.02 0.02" mass="0.05" friction="0.6"
            rgba="0.92 0.14 0.13 1"/>
    </body>
    <body name="gripper" gravcomp="1">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <camera name="wrist" pos="0 -0.07 0.05" xyaxes="1 0 0 0 0.7071 0.7071" fovy="80"/>
      <geom name="palm" type="box" size="0.046 0.011 0.006" pos="0 0 0.048" mass="0.4"
            rgba="0.20 0.22 0.28 1"/>
      <geom class="picture" type="cylinder" size="0.008 0.015" pos="0 0 0.069" rgba="0.55 0.58 0.65 1"/>
      <body name="left" pos="-0.041 0 0" childclass="finger" gravcomp="1">
        <joint name="left" axis="1 0 0"/>
        <geom name="left"/>
      </body>
      <body name="right" pos="0.041 0 0" childclass="finger" gravcomp="1">
        <joint name="right" axis="-1 0 0"/>
        <geom name="right"/>
      </body>
    </body>
  </worldbody>
  <contact><exclude body1="left" body2="right"/></contact>
  <equality><joint joint1="left" joint2="right" solref="0.01 1"/></equality>
  <actuator>
    <position joint="x" kp="1500" kv="55" forcerange="-15 15"/>
    <position joint="y" kp="1500" kv="55" forcerange="-15 15"/>
    <position joint="z" kp="1500" kv="55" forcerange="-15 15"/>
    <position joint="left" kp="500" kv="20" forcerange="-8 8"/>
  </actuator>
</mujoco>
