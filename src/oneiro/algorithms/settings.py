from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DynamicsSettings:
    steps: int = 2000
    batch: int = 256
    learning_rate: float = 2e-3
    weight_decay: float = 0.1
    input_noise: float = 0.1
    unroll: int = 3
    event_weight: float = 0.3
    critic_steps: int = 300
@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings:
    steps: int = 600
    batch: int = 256
    learning_rate: float = 5e-4
    critic_rate: float = 1e-3
    critic_decay: float = 0.1
    rollout: int = 3
    penalty: float = 0.1
    exploration: float = 0.25
    pessimism: float = 0.5
    real_share: float = 0.5
    critic_noise: float = 0.3
    start_noise: float = 0.1
