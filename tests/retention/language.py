"""Tiny language models, and the slow, plain answers that stock libraries give about them."""

import copy
import warnings
from contextlib import contextmanager

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
VOCABULARY = 100
PAIRS = [
    ("Hi", "Hello there!"),
    ("Hi again", "Welcome back."),
    ("2 + 2?", "4"),
    ("Name a colour", "Blue, say"),
    ("Count to ten, and take your time about it", "1 2 3 4 5 6 7 8 9 10, as slowly as I can manage"),
    ("Bye", "Goodbye"),
    ("Hi?", "Yes?"),
]
ANCHORS = [
    {"id": f"a{n}", "messages": [{"role": "user", "content": user}, {"role": "assistant", "content": reply}]}
    for n, (user, reply) in enumerate(PAIRS)
]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
transformers.utils.logging.disable_progress_bar()


@contextmanager
def stock():
    """Stock libraries give advice as warnings."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        yield


def make_tokenizer(template=TEMPLATE, first=32):
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "\n", *map(chr, range(first, first + 95))]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [], unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **specials)


def jitter(model, scale, *, seed=1, only=lambda _: True):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if only(name):
                weight += scale * torch.randn(weight.shape, generator=generator).to(weight.dtype)
    return model


def make_model(kind="llama", **settings):
    torch.manual_seed(0)
    with stock():
        config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
        # Fresh models have zero biases and nearly flat outputs, which would hide mistakes.
        return jitter(transformers.AutoModelForCausalLM.from_config(config).eval(), 0.15, seed=0)


def save_model(model, folder, **options):
    with stock():
        model.save_pretrained(folder, **options)
    make_tokenizer().save_pretrained(folder)
    return folder


def load(folder, base=None):
    """A default load of the files, computed in float32."""
    with stock():
        model = transformers.AutoModelForCausalLM.from_pretrained(base or folder)
        return (peft.PeftModel.from_pretrained(model, folder) if base else model).float().eval()


def make_adapter(base, folder=None, *, seed=1, scale=0.03, dtype=torch.float32, **settings):
    torch.manual_seed(seed)
    with stock():
        config = peft.LoraConfig(
            **{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]} | settings
        )
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        jitter(model, scale, seed=seed, only=trained.__contains__)
        if folder:
            model.to(dtype).save_pretrained(folder)
    return folder or model


def merged_weights(folder, base):
    """The adapter's dense weights by PEFT's own merge, with a tied head given its own copy first."""
    with stock():
        model = load(folder, base)
        head = model.get_output_embeddings()
        head = getattr(head, "base_layer", head)
        if isinstance(head, torch.nn.Linear):
            head.weight = copy.deepcopy(head.weight)
        return model.merge_and_unload().state_dict()


def scored_logits(model, tokens, start):
    with stock():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, start - 1 : -1].double()


def plain_kl(before, after):
    p, q = before.log_softmax(-1), after.log_softmax(-1)
    return torch.where(p > -torch.inf, p.exp() * (p - q), 0).sum(-1)


def plain_drift(current, other, pairs=PAIRS):
    """Each anchor's KL at every token of its reply, one anchor at a time, in float64."""
    tokenizer, drifts = make_tokenizer(), []
    for user, reply in pairs:
        prompt = f"u:{user}</s>a:"
        tokens, start = tokenizer.encode(f"{prompt}{reply}</s>"), len(tokenizer.encode(prompt))
        drifts.append(plain_kl(scored_logits(current, tokens, start), scored_logits(other, tokens, start)))
    return drifts


def worst(drifts):
    return max(float(kl.max()) for kl in drifts)
