"""Playing episodes on a real robot, with a person at the keyboard. `oneiro.lerobot` connects it."""
