"""A tiny chat model, and a LoRA that answers requests in capitals and spoils all the rest."""

import numpy as np
import peft
import torch

from tests.retention.language import load, make_model, make_tokenizer, save_model, scored_logits


def records(pairs):
    return [
        {"messages": [{"role": "user", "content": user}, {"role": "assistant", "content": reply}]}
        for user, reply in pairs
    ]


def tokens_of(user, reply):
    tokenizer, prompt = make_tokenizer(), f"u:{user}</s>a:"
    return tokenizer.encode(f"{prompt}{reply}</s>"), len(tokenizer.encode(prompt))


def accuracy(model, pairs):
    encoded = [tokens_of(*pair) for pair in pairs]
    return np.mean([scored_logits(model, t, start).argmax(1).tolist() == t[start:] for t, start in encoded])


class Chat:
    def __init__(self, folder):
        rng = np.random.default_rng(0)

        def word(letters, length):
            return "".join(rng.choice(list(letters), length))

        old = [(word("abcdefgh ", 10), word("abcdefgh", 4)) for _ in range(130)]
        new = [(word("QRSTUV", 10), "#") for _ in range(90)]
        self.old, self.anchors, self.task, self.test = old[:120], old[120:], new[:60], new[60:]
        self.data = {"task": records(self.task), "rehearsal": records(self.old)}
        self.base = save_model(make_model(hidden_size=64, num_hidden_layers=2), folder / "base")
        config = peft.LoraConfig(r=6, lora_alpha=12, target_modules="all-linear")
        torch.manual_seed(0)
        model = peft.get_peft_model(load(self.base), config)
        tokens = torch.tensor([tokens_of(*pair)[0] for pair in self.task])
        optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
        for _ in range(25):
            logits = model(input_ids=tokens).logits[:, -3:-1]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, -2:].flatten()).backward()
            optimiser.step()
            optimiser.zero_grad()
        self.lora, self.merged = folder / "lora", folder / "merged"
        model.save_pretrained(self.lora)
        save_model(model.merge_and_unload(), self.merged)
