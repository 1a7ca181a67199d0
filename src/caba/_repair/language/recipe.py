"""The settings of a language model's repair. They were chosen on a development task; see docs/repair.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """How to train."""

    written_prompts: int = 960
    borrowed_prompts: int = 600
    surveyed_tokens: int = 8000
    task_moment: float = 0.1
    input_damping: float = 0.003
    output_damping: float = 0.1
    rank_share: float = 1 / 3
    steps: int = 160
    later_steps: int = 80
    rounds: int = 4
    rate: float = 0.0015
    later_rate: float = 0.0007
    momentum: float = 0.8
    factor_damping: float = 0.007
    weight: float = 10
    weight_growth: float = 2.0
    room: float = 0.5
    task_tokens: int = 300
    rehearsal_tokens: int = 200
    prompt_tokens: int = 200
    exact_positions: int = 64
    average_weight: float = 0.0
    least_scale: float = 0.85
    stretch: float = 1.0
    label_share: float = 0.5
    hardness: float = 0.5
