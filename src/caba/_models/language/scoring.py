"""Whether a language model's greedy replies match the expected ones."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caba._anchors.texts import TextAnchor, TextAnchors
from caba._models.language.loading import quietly
from caba._models.language.reading import Keeper, choose_shortcuts, load_alone, row_length
from caba._models.language.replies import end_tokens, through_end, write_replies
from caba._models.language.sources import locate_one
from caba._models.language.tokenizers import read_template, serving_tokenizer
from caba._models.language.tokens import shared_length
from caba._models.update import Settings

# Room for the same text in other tokens. Limits are multiples of it, so that examples share batches.
_SLACK = 8


def exact_matches(model: Any, examples: TextAnchors, settings: Settings) -> NDArray[np.float64]:
    """1 where the reply's text is the example's last one, but for white space at its ends; else 0.

    A plain completion of one line is compared with the first line of the continuation.

    Raises:
        InputError: The model cannot be loaded, or an example does not fit it.
    """
    with quietly():
        source = locate_one(model, "model")
        engine, base = load_alone(source, settings.device)
        tokenizer, template = serving_tokenizer(source, base, settings), read_template(settings)
        whole = [engine.encode(example, tokenizer, template) for example in examples.items]
        prompts = [engine.encode(_question(e), tokenizer, template).open_prompt or [] for e in examples.items]
        keeper = Keeper.open(settings, (base or source).identity(), engine.device) if settings.kept else None
        choose_shortcuts(engine, tokenizer, row_length(engine, whole, examples.items), source.name, keeper)
        ends, room = end_tokens(engine, tokenizer), engine.context
        tokens = [encoded.passages[-1].tokens.tolist() for encoded in whole]
        answers = [through_end(t[shared_length(p, t) :], ends) for p, t in zip(prompts, tokens, strict=True)]
        limits = [
            int(min((len(answer) // _SLACK + 2) * _SLACK, room - len(prompt)))
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        replies = write_replies(prompts, limits, engine, tokenizer, settings.progress)

    def text(ids: list[int]) -> str:
        return str(tokenizer.decode([token for token in ids if token not in ends])).strip()

    def matches(example: TextAnchor, expected: str, found: str) -> bool:
        return expected == (
            found if example.messages or "\n" in expected else found.partition("\n")[0].strip()
        )

    return np.array(list(map(matches, examples.items, map(text, answers), map(text, replies))), np.float64)


def _question(example: TextAnchor) -> TextAnchor:
    return replace(example, messages=example.messages[:-1], completion="")
