"""What a gate costs for each kind of model, in forward passes over the anchors.

    python benchmarks/kinds.py [--anchors 2000] [NAME ...]

A forward pass is the mean of the two models' own predictions for all anchors, with no caba. The gate's time
is its result's `seconds`, the work after the models are loaded; the whole call also copies them. Each is the
least of several runs. Each case keeps part of an update, so the search has larger steps to refute.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import caba


@dataclass
class Case:
    """Two models, their anchors, how to run one without caba, and any options of the gate."""

    current: Any
    candidate: Any
    anchors: Any
    forward: Callable[[Any, Any], Any] = lambda model, anchors: model.predict_proba(anchors)
    options: dict[str, Any] = field(default_factory=dict)


CASES: dict[str, Callable[[int], Case]] = {}


def case(name):
    """Add a function from the number of anchors to a `Case`."""
    return lambda build: CASES.setdefault(name, build)


def points(count, seed, width=40, classes=6):
    rng, centres = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(classes, width))
    labels = rng.integers(classes, size=count)
    return 3 * centres[labels] / np.sqrt(width) + rng.normal(size=(count, width)), labels


def requests(count, seed, intents=45):
    """Eight words each, of which four belong to the intent."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(intents, size=count)
    own, others = (
        20 * labels[:, None] + rng.integers(30, size=(count, 4)),
        rng.integers(2500, size=(count, 4)),
    )
    return [" ".join(f"word{n}" for n in words) for words in np.hstack([own, others])], labels


def customers(count, seed):
    values, labels = points(count, seed)
    towns = (labels + np.random.default_rng(seed).integers(9, size=count)).astype(str)
    return pd.DataFrame(values).add_prefix("x").assign(town=np.char.add("town", towns)), labels


def retrained(model, draw, count):
    return Case(*(deepcopy(model).fit(*draw(3000, seed)) for seed in (1, 2)), draw(count, 3)[0])


ROUTER = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10))


@case("Text router, refitted")
def _(count):
    return retrained(ROUTER, requests, count)


@case("Text router, new intents")
def _(count):
    found = retrained(ROUTER, requests, count)
    found.candidate.fit(*requests(4000, 2, intents=60))
    return found


@case("Text router, same vocabulary")
def _(count):
    found, (texts, labels) = retrained(ROUTER, requests, count), requests(3000, 2)
    found.candidate = deepcopy(found.current)
    found.candidate[-1].fit(found.current[0].transform(texts), labels)
    return found


@case("Data frame pipeline")
def _(count):
    columns = make_column_transformer((OneHotEncoder(), ["town"]), remainder=StandardScaler())
    return retrained(make_pipeline(columns, LogisticRegression()), customers, count)


@case("Random forest")
def _(count):
    return retrained(RandomForestClassifier(random_state=0), points, count)


@case("XGBoost")
def _(count):
    return retrained(XGBClassifier(), points, count)


@case("LightGBM")
def _(count):
    return retrained(LGBMClassifier(verbose=-1, n_jobs=1), points, count)


@case("MLPClassifier")
def _(count):
    current = MLPClassifier((256, 256), early_stopping=True, random_state=0).fit(*points(3000, 1))
    candidate = deepcopy(current).set_params(early_stopping=False)
    candidate.best_loss_ = np.inf
    return Case(current, candidate.partial_fit(*points(3000, 2)), points(count, 3)[0])


@case("LogisticRegression")
def _(count):
    return retrained(LogisticRegression(C=0.001), lambda n, seed: points(n, seed, width=561), count)


@case("Linear head")
def _(count):
    found = CASES["LogisticRegression"](count)
    return Case(*(caba.Head(m.coef_, m.intercept_) for m in (found.current, found.candidate)), found.anchors)


# The models below have random weights, which cost what trained ones do. Each runs in batches of 32.


def nudged(model, scale):
    import torch

    model = deepcopy(model.eval())
    with torch.no_grad():
        for weight in model.parameters():
            weight += scale * torch.randn_like(weight)
    return model


def batched(run, size=32):
    import torch

    @torch.no_grad()
    def forward(model, anchors):
        return [run(model, anchors[start : start + size]) for start in range(0, len(anchors), size)]

    return forward


def words():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = [
        "pad",
        "end",
        "unknown",
        "user",
        "assistant",
        "system",
        "call",
        *(f"word{n}" for n in range(2500)),
    ]
    core = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "unknown"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    template = (
        "{% for t in tools or [] %}{{ t.name }} {{ t.description }} {% endfor %}"
        "{% for m in messages %}{{ m.role }} {{ m.content }} "
        "{% for c in m.tool_calls %}call {{ c.function.name }} {% endfor %}end {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    specials = {"pad_token": "pad", "eos_token": "end"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **specials)


def transformer(auto, kind, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 2507, "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "pad_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return nudged(getattr(transformers, f"AutoModelFor{auto}").from_config(config), 0.05)


@case("torch: convolutional network")
def _(count):
    import torch
    from torch import nn

    torch.manual_seed(0)
    blocks = [nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
    current = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 7 * 7, 10)).eval()
    images = torch.randn(count, 3, 32, 32).numpy()
    return Case(current, nudged(current, 0.02), images, batched(lambda model, x: model(torch.as_tensor(x))))


@case("torch: text classifier")
def _(count):
    current, read = transformer("SequenceClassification", "bert", num_labels=10), words()
    forward = batched(lambda model, texts: model(**read(texts, padding=True, return_tensors="pt")))
    return Case(current, nudged(current, 0.03), requests(count, 3)[0], forward, {"tokenizer": read})


@case("torch: image classifier")
def _(count):
    from transformers import ViTImageProcessorPil

    current = transformer("ImageClassification", "vit", num_labels=10, image_size=32, patch_size=8)
    images, read = (
        np.random.default_rng(0).integers(256, size=(count, 32, 32, 3)),
        ViTImageProcessorPil(size=32),
    )
    forward = batched(lambda model, part: model(**read(list(part), return_tensors="pt")))
    return Case(current, nudged(current, 0.02), np.uint8(images), forward, {"tokenizer": read})


@case("torch: encoder-decoder")
def _(count):
    current = transformer(
        "Seq2SeqLM", "t5", d_ff=512, d_kv=32, num_decoder_layers=2, decoder_start_token_id=0
    )
    read, texts = words(), zip(requests(count, 3)[0], requests(count, 4)[0], strict=True)

    def run(model, part):
        prompts, replies = ([anchor[key] for anchor in part] for key in ("prompt", "completion"))
        return model(**read(prompts, text_target=replies, padding=True, return_tensors="pt")).loss

    anchors = [{"prompt": prompt, "completion": reply} for prompt, reply in texts]
    return Case(current, nudged(current, 0.01), anchors, batched(run), {"tokenizer": read})


def policies(count, **options):
    import torch
    from stable_baselines3 import PPO

    current, candidate = (PPO("MlpPolicy", "Pendulum-v1", seed=0) for _ in range(2))
    candidate.policy = nudged(current.policy, 0.1)
    seen = torch.randn(count, 3).numpy()
    return Case(current, candidate, seen, batched(lambda model, x: model.predict(x), 256), options)


case("torch: PPO policy")(policies)
case("torch: PPO policy, executed actions")(lambda count: policies(count, audit="actions", budget=0.3))


def prompts(count, **options):
    """A list of three, of which the last is known to fit."""
    import torch
    import transformers

    model, read, folder = (
        nudged(transformer("CausalLM", "llama"), 0.1),
        words(),
        tempfile.TemporaryDirectory(),
    )
    with torch.no_grad():  # So that it calls tools.
        model.model.norm.weight[0], model.lm_head.weight[:, 0] = 1, 0
        model.model.embed_tokens.weight[:, 0], model.lm_head.weight[read.vocab["call"], 0] = 8, 2.5
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder.name)
    read.save_pretrained(folder.name)
    system, *others = (" ".join(requests(3, seed)[0]) for seed in range(3))
    tools = [{"name": f"word{n}", "description": text} for n, text in enumerate(requests(5, 5)[0])]
    current = {"model": folder.name, "system": system, "tools": tools}
    offered = [current | {"system": text} for text in (*others, f"word7 {system.partition(' ')[2]}")]
    texts = zip(requests(count, 3)[0], requests(count, 4)[0], strict=True)
    anchors = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in texts
    ]

    def run(_, part, _folder=folder):
        chats = [[{"role": "system", "content": system}, *anchor["messages"]] for anchor in part]
        return model(**read.apply_chat_template(chats, tools, padding=True, return_tensors="pt")).logits[
            0, 0, 0
        ]

    budget = 1.1 * caba.drift(current, offered[-1], anchors, **options).worst_kl + 1e-4
    return Case(current, offered, anchors, batched(run), options | {"budget": budget})


case("torch: list of prompts")(prompts)
case("torch: list of prompts, choice of tools")(lambda count: prompts(count, audit="tools"))


def least(function, *, seconds=1.0):
    """The least that the function returns, over three runs or a second of them."""
    found, end = [], time.perf_counter() + seconds
    while len(found) < 3 or time.perf_counter() < end:
        found.append(function())
    return np.min(found, axis=0)


def measure(name, count):
    own, results = CASES[name](count), []

    def forward():
        start = time.perf_counter()
        for model in (own.current, own.candidate):
            own.forward(model, own.anchors)
        return (time.perf_counter() - start) / 2

    def gate():
        start = time.perf_counter()
        results[:] = [caba.gate(own.current, own.candidate, own.anchors, **own.options)]
        return results[0].seconds, time.perf_counter() - start

    one, (gated, whole) = least(forward), least(gate)
    print(
        f"| {name} | {results[0].path} | {results[0].step:g} | {1000 * one:.3g} | {1000 * gated:.3g} "
        f"| {gated / one:.1f} | {1000 * whole:.3g} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="Only the cases whose names hold this.")
    parser.add_argument("--anchors", type=int, default=2000)
    given = parser.parse_args()
    print(
        "| Model | Path | Step | Forward pass, ms | Gate, ms | Passes | Whole call, ms |\n" + "|---" * 7 + "|"
    )
    for name in CASES:
        if not given.names or any(part.lower() in name.lower() for part in given.names):
            measure(name, given.anchors)
