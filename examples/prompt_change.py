"""Choose the most preferred of three system prompts that keeps the replies of the current one.

    python examples/prompt_change.py [MODEL]

Needs the extra `llm`, and downloads a model of 270 MB unless you name one.
"""

import sys

import caba

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = ["What is the capital of France?", "Is my card safe abroad?", "Say hello in Spanish."]
WORDINGS = [
    "Answer in one word, in capital letters.",
    "You are a helpful assistant. Be brief.",
    "You are a helpful, polite assistant.",
]

current = {"model": MODEL, "system": "You are a helpful assistant."}
candidates = [current | {"system": wording} for wording in WORDINGS]
# The current prompt's replies are written once, and every candidate is scored on them.
anchors = [{"prompt": request} for request in REQUESTS]

# A few words can move one token by more than most changes of weights do.
result = caba.gate(current, candidates, anchors, budget=1.0, max_new_tokens=16, trace=True)

for wording, found in zip(WORDINGS, result.trace, strict=True):
    print(f"{found.kl:7.3f} nats  {wording}")
print(result.reason)
if result:
    print("Serve:", result.model["system"])
