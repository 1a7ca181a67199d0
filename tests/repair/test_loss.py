import peft
import pytest
import torch
import transformers

import caba
from caba._repair.penalty import penalty
from tests.repair.chat import accuracy, records, tokens_of
from tests.retention.language import jitter, load, make_tokenizer, plain_drift, worst


def test_the_penalty_is_that_of_the_exact_kl_or_a_little_less(chat):
    model, pairs = load(chat.base), chat.old[:4]
    loss = caba.RetentionLoss(model, make_tokenizer(), records(pairs), weight=1)
    assert float(loss.penalty().detach()) == pytest.approx(0, abs=1e-6)
    exact = float(penalty(torch.cat(plain_drift(load(chat.base), jitter(model, 0.01), pairs)), 0.05).mean())
    assert 0.8 * exact < float(loss.penalty().detach()) <= exact


def test_with_the_trainer_it_learns_the_task_and_drifts_far_less(chat, tmp_path):
    def example(pair):
        tokens, start = tokens_of(*pair)
        return {"input_ids": tokens, "labels": [-100] * start + tokens[start:]}

    def trained(weight):
        torch.manual_seed(0)
        model = peft.get_peft_model(
            load(chat.base), peft.LoraConfig(lora_alpha=16, target_modules="all-linear")
        )
        loss = caba.RetentionLoss(
            model, make_tokenizer(), chat.data["rehearsal"], weight=weight, batch_size=2
        )
        settings = {"learning_rate": 0.01, "max_steps": 25, "gradient_accumulation_steps": 2, "use_cpu": True}
        arguments = transformers.TrainingArguments(
            tmp_path, save_strategy="no", disable_tqdm=True, **settings
        )
        data = list(map(example, chat.task))
        transformers.Trainer(model, arguments, train_dataset=data, compute_loss_func=loss).train()
        return accuracy(model.eval(), chat.test), worst(plain_drift(load(chat.base), model, chat.anchors))

    (_, plain), (skill, held) = trained(0), trained(1)
    assert skill > 0.8
    assert held < plain / 4


@pytest.mark.parametrize(("rehearsal", "cause"), [([], "empty"), ([{"prompt": "Hi"}], "no reply")])
def test_bad_rehearsal_is_refused(chat, rehearsal, cause):
    with pytest.raises(caba.InputError, match=cause):
        caba.RetentionLoss(load(chat.base), make_tokenizer(), rehearsal)
