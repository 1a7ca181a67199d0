"""Training and measuring with stock transformers and PEFT, so that no figure rests on caba's arithmetic."""

from pathlib import Path

import numpy as np
import peft
import torch
import transformers

RANK, LEARNING_RATE, BATCH = 8, 1e-3, 8


class Model:
    """The base in float32, with an adapter if one is given."""

    def __init__(self, base: str, adapter: Path | None = None):
        transformers.utils.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        self.network = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        if adapter:
            self.network = peft.PeftModel.from_pretrained(self.network, adapter, is_trainable=True).eval()

    def fine_tune(self, records: list[dict], out: Path, seed: int) -> None:
        """One epoch of AdamW on the adapter, or on a new one."""
        torch.manual_seed(seed)
        if not isinstance(self.network, peft.PeftModel):
            config = peft.LoraConfig("CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
            self.network = peft.get_peft_model(self.network, config)
        optimiser = torch.optim.AdamW(
            [p for p in self.network.parameters() if p.requires_grad], LEARNING_RATE
        )
        for start in range(0, len(records), BATCH):
            logits, labels = map(torch.cat, self._replies(records[start : start + BATCH]))
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimiser.step()
            optimiser.zero_grad()
        self.network.save_pretrained(out)

    @torch.no_grad()
    def accuracy(self, records: list[dict]) -> float:
        """The percentage whose reply greedy decoding would give exactly."""
        ordered = sorted(records, key=lambda record: len(self._tokens(record)[0]))
        batches = (self._replies(ordered[start : start + 32]) for start in range(0, len(ordered), 32))
        pairs = (pair for batch in batches for pair in zip(*batch, strict=True))
        return 100 * float(np.mean([torch.equal(logits.argmax(1), labels) for logits, labels in pairs]))

    @torch.no_grad()
    def drift(self, other: "Model", records: list[dict]) -> np.ndarray:
        """Each record's worst KL from this model to the other."""
        worst = []
        for record in records:
            before, after = (model._replies([record])[0][0].log_softmax(1) for model in (self, other))
            worst.append(float((before.exp() * (before - after)).sum(1, dtype=torch.float64).max()))
        return np.array(worst)

    def _tokens(self, record: dict) -> tuple[list[int], int]:
        whole, prompt = (
            self.tokenizer.apply_chat_template(turns, add_generation_prompt=opens, return_dict=False)
            for turns, opens in ((record["messages"], False), (record["messages"][:-1], True))
        )
        # A template may write a line break after the end token, but a model stops there.
        return whole[: whole.index(self.tokenizer.eos_token_id, len(prompt)) + 1], len(prompt)

    def _replies(self, records: list[dict]) -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
        """For each record, the logits that predict its reply, and that reply."""
        encoded = list(map(self._tokens, records))
        # Padding on the right cannot reach the tokens before it.
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(own) for own, _ in encoded], batch_first=True)
        places = torch.arange(tokens.shape[1])
        reply = torch.stack([(start <= places) & (places < len(own)) for own, start in encoded])
        states = self.network.get_decoder()(input_ids=tokens).last_hidden_state[:, :-1][reply[:, 1:]]
        counts = reply.sum(1).tolist()
        return self.network.get_output_embeddings()(states).split(counts), tokens[reply].split(counts)
