"""Teach a TF-IDF router a new intent without moving what it does on the old ones.

    python examples/router.py

Needs the extra `sklearn`. The requests are made from templates.
"""

import itertools
import random
import tempfile

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import caba

OPENINGS = ["please", "can you", "i need to", "help me", "how do i", "i would like to"]
ENDINGS = ["", "today", "right now", "for me", "before friday", "thanks"]
INTENTS = {
    "balance": ["check my balance", "see how much money i have", "show what is in my account"],
    "freeze": ["freeze my card", "block my lost card", "stop payments on my card"],
    "transfer": ["send money to my sister", "move funds to savings", "wire my rent"],
    "travel": ["book a flight", "find a hotel room", "use my card abroad"],
}


def requests(intents):
    """Three disjoint parts, of (text, intent): to train on, to hold out as anchors, and to test on."""
    rows = [
        (" ".join(words).strip(), intent)
        for intent in intents
        for words in itertools.product(OPENINGS, INTENTS[intent], ENDINGS)
    ]
    random.Random(0).shuffle(rows)  # noqa: S311
    return rows[::3], rows[1::3], rows[2::3]


def train(rows):
    return make_pipeline(TfidfVectorizer(), LogisticRegression(C=10)).fit(*zip(*rows, strict=True))


def accuracy(model, rows):
    texts, intents = zip(*rows, strict=True)
    return (model.predict(texts) == intents).mean()


old_train, held_out, old_test = requests(["balance", "freeze", "transfer"])
new_train, _, new_test = requests(["travel"])
current, candidate = train(old_train), train(old_train + new_train)

# The whole pipeline is measured on raw text, so it does not matter that the vectoriser was fitted again.
anchors = [{"text": text, "label": intent} for text, intent in held_out]
print(f"The whole candidate drifts {caba.drift(current, candidate, anchors).worst_kl:.3f} nats.")

with tempfile.TemporaryDirectory() as out:
    result = caba.gate(current, candidate, anchors, budget=0.05, out=out)
    print(result.reason)
    shipped = caba.load(out)

print("Path:", result.receipt["predicate"]["contract"]["path"])
for name, model in {"current": current, "candidate": candidate, "shipped": shipped}.items():
    print(f"{name:10} old intents {accuracy(model, old_test):4.0%}   travel {accuracy(model, new_test):4.0%}")
