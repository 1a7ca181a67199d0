"""Add each further domain of CLINC150 to a TF-IDF router of three domains, and gate it with the defaults.

    python benchmarks/new_domains.py FOLDER

FOLDER holds data_full.json and domains.json (Larson et al., 2019). Models are trained on the training
split, the anchors are the old domains' validation split, and accuracy is on the test split.
"""

import json
import sys
from functools import cache
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import caba

OLD = ("banking", "credit_cards", "kitchen_and_dining")


@cache
def read(folder, name):
    return json.loads((folder / f"{name}.json").read_bytes())


def rows(folder, split, domains):
    intents = {intent for domain in domains for intent in read(folder, "domains")[domain]}
    return tuple(
        map(list, zip(*(row for row in read(folder, "data_full")[split] if row[1] in intents), strict=True))
    )


@cache
def router(folder, domains):
    model = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=10, max_iter=300))
    return model.fit(*rows(folder, "train", domains))


def add_domain(folder, domain, **terms):
    current, candidate = router(folder, OLD), router(folder, (*OLD, domain))
    result = caba.gate(current, candidate, rows(folder, "val", OLD)[0], **terms)

    def accuracy(model, domains):
        texts, intents = rows(folder, "test", domains)
        return float((model.predict(texts) == intents).mean())

    return {
        "new_intents": result.path_facts["new_classes"],
        "step": result.step,
        "worst_kl": result.worst_kl,
        "flips": result.drift.flips,
        "ungated": accuracy(candidate, [domain]),
        "gated": accuracy(result.model or current, [domain]),
        "old_before": accuracy(current, OLD),
        "old_after": accuracy(result.model or current, OLD),
    }


if __name__ == "__main__":
    data = Path(sys.argv[1])
    print("| New domain | Step | Worst KL | Flips | New, ungated | Gated | With 3 violations | Old, change |")
    print("|---" * 8 + "|")
    for name in read(data, "domains"):
        if name not in OLD:
            found, looser = add_domain(data, name), add_domain(data, name, violations=3)
            print(
                f"| {name} | {found['step']:g} | {found['worst_kl']:.3f} | {found['flips']} "
                f"| {found['ungated']:.1%} | {found['gated']:.1%} | {looser['gated']:.1%} "
                f"| {100 * (found['old_after'] - found['old_before']):+.1f} |"
            )
