"""The built-in MuJoCo scene: put the cube on the pad, past the vase."""
