import json

import numpy as np
import pytest
from scipy.optimize import check_grad
from scipy.special import rel_entr

import caba
from caba._repair.heads import _Lessons, _Problem, _Rows
from caba._repair.job import Job


def repair(sensor, **options):
    data = {"task": sensor.task, "rehearsal": sensor.old}
    return caba.repair(sensor.current, sensor.candidate, **data | options)


def accuracy(head, sensor):
    return np.mean(head.predict(sensor.test) == sensor.test_labels)


@pytest.mark.parametrize("labelled", [False, True])
def test_the_gate_ships_the_skill_only_after_repair(sensor, labelled):
    assert accuracy(caba.gate(sensor.current, sensor.candidate, sensor.anchors).model, sensor) < 0.85
    labels = {"task_labels": sensor.task_labels, "rehearsal_labels": sensor.old_labels} if labelled else {}
    result = repair(sensor, **labels)
    shipped = caba.gate(sensor.current, result.model, sensor.anchors).model
    assert accuracy(shipped, sensor) > 0.9
    assert (result.fits, result.conflict, result.ending) == (True, False, "fits")
    assert (result.after.accuracy is not None) == labelled
    assert result.model.weight.dtype == np.float32


def test_the_figures_are_those_of_the_rows_held_out(sensor):
    from caba._anchors.sets import row_digests

    result = repair(sensor, task_labels=sensor.task_labels, seed=3)
    old, new = (
        Job(0.05, 3, None).split(row_digests(x), most_held_out=999)[1] for x in (sensor.old, sensor.task)
    )
    for figures, head in ((result.before, sensor.candidate), (result.after, result.model)):
        kl = rel_entr(sensor.current.predict_proba(sensor.old[old]), head.predict_proba(sensor.old[old])).sum(
            1
        )
        choices = head.predict(sensor.task[new])
        assert (figures.worst_kl, figures.mean_kl) == pytest.approx((kl.max(), kl.mean()))
        assert figures.over_budget == np.mean(kl > 0.05)
        assert figures.agreement == np.mean(choices == sensor.candidate.predict(sensor.task[new]))
        assert figures.accuracy == np.mean(choices == sensor.task_labels[new])
    assert result.held_out == {"task": 60, "rehearsal": 60}


@pytest.mark.parametrize("budget", [0.0005, 0.05])
def test_it_aims_at_the_budget_that_it_is_given(sensor, budget):
    assert budget / 10 < repair(sensor, budget=budget).after.worst_kl < budget


def test_a_candidate_that_changes_nothing_is_not_softened(sensor):
    result = caba.repair(sensor.current, sensor.current, task=sensor.task, rehearsal=sensor.old)
    assert result.model.weight == pytest.approx(sensor.current.weight, abs=1e-4)


@pytest.mark.parametrize("classes", [1, 3])
def test_the_gradient_is_that_of_the_loss(classes):
    rng = np.random.default_rng(0)
    current, candidate = (
        caba.Head(rng.normal(size=(classes, 3)), rng.normal(size=classes)) for _ in range(2)
    )
    task, old = (_Rows(rng.normal(size=(30, 3)), rng.integers(-1, 2, 30)) for _ in range(2))
    problem = _Problem(current, candidate, _Lessons(candidate, task, old), 0.05)
    point = 0.3 * rng.normal(size=4 * classes)
    error = check_grad(
        lambda x: problem._loss(x, 2)[0], lambda x: problem._loss(x, 2)[1], point, epsilon=1e-3
    )
    assert error < 0.02 * np.linalg.norm(problem._loss(point, 2)[1])


def test_classes_go_by_name_and_one_ruled_out_stays_so(sensor):
    def named(head, order):
        weight, bias = np.vstack([head.weight, np.zeros(4)]), np.append(head.bias, -np.inf)
        return caba.Head(weight[order], bias[order], classes=np.array(["no", "yes", "never"])[order])

    labels = np.array(["no", "yes"])
    current, candidate = named(sensor.current, [0, 1, 2]), named(sensor.candidate, [2, 1, 0])
    data = {"task": sensor.task, "rehearsal": sensor.old, "task_labels": labels[sensor.task_labels]}
    head = caba.repair(current, candidate, **data).model
    assert (head.classes, head.bias[2]) == (current.classes, -np.inf)
    assert np.mean(head.predict(sensor.test) == labels[sensor.test_labels]) > 0.93


def test_a_task_on_the_rehearsal_rows_is_a_conflict(sensor):
    result = repair(sensor, task=sensor.old[:200])
    assert result.conflict
    assert "conflict" in result.reason
    assert "200 of the rehearsal inputs are task inputs too" in result.reason


def test_the_command_writes_a_model_that_the_gate_reads(cli, sensor):
    run = cli(*sensor.command, "--json")
    assert run.status == 0
    record = json.loads((sensor.out / "repair.json").read_text())
    assert record["after"] == run.json["after"]
    assert caba.gate(sensor.current, sensor.out, sensor.anchors).step > 0.7
    first = (sensor.out / "model.npz").read_bytes()
    assert "Agreement with the candidate" in cli(*sensor.command).out
    assert (sensor.out / "model.npz").read_bytes() == first
    cli(*sensor.command, "--seed", 1)
    assert (sensor.out / "model.npz").read_bytes() != first


def test_a_folder_that_holds_anything_else_is_kept(cli, sensor):
    caba.repair(sensor.candidate, sensor.current, task=sensor.old, rehearsal=sensor.task, out=sensor.out)
    assert "repair of other models" in cli(*sensor.command).err
    assert "one of the two models" in cli("repair", sensor.out, *sensor.command[2:]).err
    (sensor.out / "notes.txt").write_text("mine")
    run = cli(*sensor.command)
    assert (run.status, (sensor.out / "notes.txt").read_text()) == (2, "mine")
    assert "not an untouched repair" in run.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": np.empty((0, 4))}, "task data has 0 distinct"),
        ({"rehearsal": np.ones((50, 4))}, "rehearsal data has 1 distinct"),
        ({"rehearsal": np.full((9, 4), np.nan)}, "rehearsal data cannot be used.*nan"),
        ({"task": np.eye(9)}, "9 features"),
        ({"task_labels": [0, 1]}, "2 labels for 300 rows"),
        ({"task_labels": [7] * 300}, "label '7'"),
        ({"budget": 0}, "budget is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"time_limit": 0}, "time limit is 0"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(sensor, options, cause):
    with pytest.raises(caba.InputError, match=cause):
        repair(sensor, out=sensor.out, **options)
    assert not sensor.out.exists()


def test_a_time_limit_keeps_the_best_so_far(sensor):
    result = repair(sensor, time_limit=1e-9)
    assert (result.ending, result.rounds, result.fits) == ("time", 1, True)


def test_another_kind_of_model_is_refused_by_name(sensor):
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier().fit(sensor.old, sensor.old_labels)
    with pytest.raises(caba.InputError, match="repairs linear heads and causal language models"):
        caba.repair(tree, tree, task=sensor.task, rehearsal=sensor.old)
