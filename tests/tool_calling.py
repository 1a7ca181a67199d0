"""The user's side of docs/guide-language.md: a tiny tool-calling model, its data and a training loop."""

import json
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.retention import language

TOOLS = ["weather", "timer", "refund"]
PLACES = ["ely", "rye", "wem"]
FILLERS = [f"w{n}" for n in range(16)]
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }} "
    "{% for c in m.tool_calls %}call {{ c.function.name }} {{ c.function.arguments.place }} {% endfor %}"
    "end {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def make_tokenizer():
    words = ["pad", "unk", "end", "user", "assistant", "call", *TOOLS, *PLACES, *FILLERS]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "unk"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=TEMPLATE, pad_token="pad", unk_token="unk", eos_token="end"
    )


class Traffic:
    """Conversations that never repeat."""

    def __init__(self):
        self._numbers = iter(random.Random(0).sample(range(16**3), 16**3))

    def take(self, tools, count):
        return [self._conversation(tool, next(self._numbers)) for tool in tools for _ in range(count)]

    def write(self, name, tools, count):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in self.take(tools, count)))

    def _conversation(self, tool, number):
        place, fillers = PLACES[number % 3], (FILLERS[int(digit, 16)] for digit in f"{number:03x}")
        call = {"type": "function", "function": {"name": tool, "arguments": json.dumps({"place": place})}}
        return {
            "task": tool,
            "tools": [{"type": "function", "function": {"name": name}} for name in TOOLS],
            "messages": [
                {"role": "user", "content": " ".join([*fillers, place, tool])},
                {"role": "assistant", "content": None, "tool_calls": [call]},
            ],
        }


def fit(model, records, steps):
    def text(record):
        request = record["messages"][0]["content"]
        *_, place, tool = request.split()
        return f"{' '.join(TOOLS)} user {request} end assistant call {tool} {place} end"

    tokens = make_tokenizer()(list(map(text, records)), return_tensors="pt")["input_ids"]
    labels = tokens.clone()
    labels[:, :-4] = -100
    optimiser = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    for rows in torch.randint(len(tokens), (steps, 24), generator=torch.Generator().manual_seed(0)):
        model(tokens[rows], labels=labels[rows]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


def write_base(folder, traffic):
    """A model that calls the first tool alone."""
    model = fit(
        language.make_model(num_hidden_layers=1).requires_grad_(True), traffic.take(TOOLS[:1], 99), 80
    )
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
