"""Oneiro's plug-in for `lerobot-rollout`: the policy type `oneiro`, and the strategy `oneiro`.

`--strategy.discover_packages_path=oneiro.lerobot` makes LeRobot import every module here. It finds
a policy's parts by the names of their modules and classes. Nothing else in Oneiro imports them.
"""
