import numpy as np
import pytest
from scipy.special import rel_entr, softmax

import caba
from tests.repair.chat import records
from tests.retention.language import TEMPLATE, load, plain_drift, worst


def test_each_step_has_the_figures_of_the_interpolated_head(sensor):
    task = {"features": sensor.task, "label": sensor.task_labels}
    found, start = caba.calibrate(sensor.current, sensor.candidate, sensor.old, task=task), sensor.current
    assert [change.step for change in found.steps] == [0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1]
    before = start.predict_proba(sensor.old)
    for change in found.steps:
        head = caba.Head(start.weight + change.step * (sensor.candidate.weight - start.weight), start.bias)
        kl = rel_entr(before, head.predict_proba(sensor.old)).sum(1)
        assert (change.worst_kl, change.mean_kl) == pytest.approx((kl.max(), kl.mean()), rel=1e-4)
        assert change.flipped == np.mean(head.predict(sensor.old) != start.predict(sensor.old))
        assert change.accuracy == np.mean(head.predict(sensor.task) == sensor.task_labels)
    warmer, rounded = found.yardsticks
    assert warmer.worst_kl == pytest.approx(rel_entr(before, softmax(np.log(before) / 1.1, 1)).sum(1).max())
    assert 0 < rounded.worst_kl < 1e-4


def test_a_language_model_is_calibrated_beside_bfloat16(chat):
    found = caba.calibrate(chat.base, chat.lora, records(chat.anchors), task=records(chat.test), grid=0.5)
    none, half, whole = found.steps
    expected = worst(plain_drift(load(chat.base), load(chat.lora, chat.base), chat.anchors))
    assert none.worst_kl == 0 < half.worst_kl < whole.worst_kl == pytest.approx(expected, rel=1e-3)
    assert (none.accuracy, whole.accuracy, whole.agreement) == (0, 1, 1)
    stock = worst(plain_drift(load(chat.base), load(chat.base).bfloat16(), chat.anchors))
    assert stock / 10 < found.yardsticks[1].worst_kl < 3 * stock


@pytest.mark.usefixtures("recipe")
def test_a_line_break_after_the_end_token_is_no_part_of_the_answer(chat):
    template = TEMPLATE.replace("{% endfor", "{{ '\\n' if m.role == 'assistant' else '' }}{% endfor")
    models, options = (chat.base, chat.lora), {"task": records(chat.test), "chat_template": template}
    assert caba.calibrate(*models, records(chat.anchors), grid=1, **options).steps[1].accuracy == 1
    assert caba.repair(*models, rehearsal=records(chat.old[:9]), **options).before.accuracy == 1


def test_the_command_prints_a_table_or_json(cli, sensor, tmp_path):
    command = ["calibrate", *sensor.command[1:3], "--development", tmp_path / "old.npy"]
    assert "Task accuracy" in cli(*command, *sensor.data[:2]).out
    assert "Task accuracy" not in cli(*command).out
    assert cli(*command, "--json").json["yardsticks"][1]["name"] == "Products in bfloat16"
    np.save(tmp_path / "old.npy", np.empty((0, 4)))
    assert "development data is empty" in cli(*command).err
