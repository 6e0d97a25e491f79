"""A Gymnasium env, named by its id or as `module:factory`. It runs in a process of its own."""
