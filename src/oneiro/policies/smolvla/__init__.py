"""SmolVLA, a plug-in that comes with Oneiro. The real `lerobot` runs it."""
