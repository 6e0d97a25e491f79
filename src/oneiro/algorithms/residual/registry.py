"""The algorithms that train a residual, by the names that the setting `algorithm` takes.

An entry is a subclass of `Algorithm`, or the `module:name` of one.
"""

ALGORITHMS: dict[str, type | str] = {
    "actor_critic": "oneiro.algorithms.residual.actor_critic:ActorCritic",
}
