"""A user's Gymnasium env, named as `module:factory`. The package itself is never imported."""
