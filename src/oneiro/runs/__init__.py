"""Output folders, and the one rule for when a command may resume or replace one."""
