"""Peak memory as an anchor grows, with a vocabulary of 260,000 and a sliding window.

    python benchmarks/long_anchor.py

The model is tiny otherwise, so that only masks and logits could take room. The last 2,000 tokens are scored.
"""

import tempfile
from multiprocessing import get_context
from pathlib import Path

from processes import CABA, heading, line, timed, write_rows

VOCABULARY, SCORED = 260_000, 2000


def write_models(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))  # noqa: S106
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, sliding_window=4096, **sizes
    )
    transformers.utils.logging.disable_progress_bar()
    for name in ("old", "new"):
        transformers.MistralForCausalLM(config).save_pretrained(folder / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder / name)


with tempfile.TemporaryDirectory() as temporary:
    scratch = Path(temporary)
    # Elsewhere, since a child's peak memory starts from its parent's.
    (writer := get_context("fork").Process(target=write_models, args=[scratch])).start()
    writer.join()
    heading("Tokens", "Peak MB", "Its logits would take, MB")
    for length in (3200, 32_000):
        words = [f" {n * 7919 % VOCABULARY}" for n in range(length)]
        anchor = {"prompt": "".join(words[:-SCORED]), "completion": "".join(words[-SCORED:])}
        anchors = write_rows(scratch / "anchor.jsonl", [anchor])
        run = timed(*CABA, "drift", scratch / "old", scratch / "new", "--anchors", anchors, "--json")
        line(f"{length:,}", f"{run.megabytes:.0f}", f"{4 * length * VOCABULARY / 1e6:,.0f}")
