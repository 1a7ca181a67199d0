"""The same models and scored tokens for llama.cpp and for caba. `language_gate.py` runs this.

python benchmarks/llama_inputs.py BASE LORA ANCHORS.jsonl CONVERTER FOLDER WINDOWS
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
base, lora, anchors, converter, folder, windows = sys.argv[1:]
folder, tokenizer = Path(folder), AutoTokenizer.from_pretrained(base)

model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), lora)
model.merge_and_unload().save_pretrained(folder / "merged")
tokenizer.save_pretrained(folder / "merged")
source = base if Path(base).is_dir() else snapshot_download(base, allow_patterns=["*.json", "*.safetensors"])
for model, name in ((source, "base"), (folder / "merged", "merged")):
    subprocess.run([sys.executable, converter, model, folder / f"{name}.gguf", "f32"], check=True)

# Words of one token each, so that both programs cut the text into the same tokens.
rows = map(json.loads, Path(anchors).read_text(encoding="utf-8").splitlines())
text = " ".join(message["content"] for row in rows for message in row["messages"][1:])
words = [word for word in re.findall(r" [A-Za-z]+", text) if len(tokenizer.tokenize(word)) == 1]
starts = np.random.default_rng(0).choice(len(words) - WINDOW, int(windows), replace=False)
pieces, scored = [words[start : start + WINDOW] for start in starts], WINDOW // 2 + 1
with (folder / "windows.jsonl").open("w") as file:
    for piece in pieces:  # llama.cpp scores the second half of each window.
        print(
            json.dumps({"prompt": "".join(piece[:scored]), "completion": "".join(piece[scored:])}), file=file
        )
(folder / "text.txt").write_text("".join(map("".join, pieces)))
