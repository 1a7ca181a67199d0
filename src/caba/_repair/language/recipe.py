"""The settings of a language model's repair. They were chosen on a development task; see docs/repair.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """How long and how hard to train, for a budget of 0.05.

    Attributes:
        written_prompts: More rehearsal, which the current model writes.
        borrowed_prompts: And sentences of the rehearsal set, as prompts.
        answered_requests: Requests of the task that it answers in its old way, for text on that subject.
        spliced_decoys: Old text with pieces of the task in it.
        surveyed_tokens: From which the layers' second moments are taken.
        steps: In the first round; `later_steps` in each after it.
        rate: The longest step in the first round, in whitened coordinates; `later_rate` after it.
        weight: Of the penalty in the first round. It doubles in each after it.
        room: Training stops once the worst held-out KL is within this share of the budget.
    """

    written_prompts: int = 960
    borrowed_prompts: int = 600
    answered_requests: int = 240
    spliced_decoys: int = 480
    surveyed_tokens: int = 8000
    rounds: int = 3
    steps: int = 400
    later_steps: int = 80
    rate: float = 0.003
    later_rate: float = 0.0015
    weight: float = 0.8
    room: float = 0.6
