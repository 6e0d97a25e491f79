"""SmolVLA, run by the real `lerobot`. Only `building` imports that."""
