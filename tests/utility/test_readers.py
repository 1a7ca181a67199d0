import json
import shutil

import polars as pl
import pytest

import caba
from tests.utility.scores import rows, tasks, write_csv


def summary(result):
    return {task.claim.name: (task.pairs, task.wins, task.losses) for task in result.tasks}


def edit_json(source, target, change):
    document = json.loads(source.read_text(encoding="utf-8"))
    change(document)
    target.write_text(json.dumps(document))
    return target


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"])
@pytest.mark.parametrize(
    "spell", [int, float, bool, lambda s: " PASS" if s else "Fail", lambda s: str(bool(s)).upper()]
)
def test_tables(tmp_path, suffix, spell):
    baseline, candidate = (
        [{**row, "item": int(row["item"][1:])} for row in rows(s)] for s in tasks(a=(3, 5, 1))
    )
    frame = pl.DataFrame([{**row, "score": spell(row["score"])} for row in candidate[::-1]]).rename(str.title)
    path = tmp_path / f"candidate.{suffix}"
    writers = {"jsonl": frame.write_ndjson, "json": frame.write_json, "parquet": frame.write_parquet}
    writers |= {
        "xlsx": frame.write_excel,
        "csv": frame.write_csv,
        "tsv": lambda p: frame.write_csv(p, separator="\t"),
    }
    writers[suffix](path)
    result = caba.compare(write_csv(tmp_path / "baseline.csv", baseline), path)
    assert (summary(result), result["a"].lost) == ({"a": (9, 3, 1)}, ("8",))


def test_accents_match_however_they_are_composed():
    assert summary(caba.compare({"a": {"caf\u00e9": 0}}, {"a": {"cafe\u0301": 1}})) == {"a": (1, 1, 0)}


def test_metrics_in_columns_or_rows(tmp_path):
    for name, f1 in (("b", "0,5"), ("c", "0,75")):
        (tmp_path / f"{name}.csv").write_text(f"task;id;em;f1\na;007;1;{f1}\na;7;0;0\n")
        (tmp_path / f"{name}.txt").write_text(f"task;id;metric;score\na;1;em;1\na;1;f1;{f1}\n")
    result = caba.compare(tmp_path / "b.csv", tmp_path / "c.csv", metric=["em", "f1"])
    assert (summary(result), result["a (f1)"].won) == ({"a (em)": (2, 0, 0), "a (f1)": (2, 1, 0)}, ("007",))
    assert (result.sources[0]["separator"], result.sources[0]["decimal"]) == (";", ",")
    long = tmp_path / "b.txt", tmp_path / "c.txt"
    assert summary(caba.compare(*long)) == {"a (em)": (1, 0, 0), "a (f1)": (1, 1, 0)}
    assert summary(caba.compare(*long, metric="f1")) == {"a (f1)": (1, 1, 0)}
    with pytest.raises(caba.InputError, match="No task has the metric 'F2'"):
        caba.compare(*long, metric=["f1", "F2"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,score\n1,1\n", "no column 'task'"),
        ("task,item,score\na,1,1\na,2,1\n,Total,2\n", "no task or no item in 1 of its rows, on lines 4"),
        ("task,item,score,cluster\na,1,1,x\na,2,1,\n", "1 item with no cluster: a '2'"),
        ("task,item,score,item_hash\na,1,1,x\na,2,1,z\n", "1 item with one content in"),
        ("task,item,score,repeat\na,1,2,0\na,1,0,1\na,2,1,0\n", "1 item outside the range"),
        ("task,item,score,repeat,slice\na,1,1,0,x\na,1,0,1,y\na,2,1,0,x\n", "1 item whose repeats differ"),
        ("task,item,score\na,1,85%\na,2,n/a\n", "2 items unscored"),
    ],
)
def test_table_refusals(tmp_path, text, message):
    (tmp_path / "b.csv").write_text("task,item,score,item_hash\na,1,1,x\na,2,1,y\n")
    (tmp_path / "c.csv").write_text(text)
    with pytest.raises(caba.InputError, match=message):
        caba.compare(tmp_path / "b.csv", tmp_path / "c.csv")


# In the tools' fixtures the candidate mends sums 0, 1 and 2, and breaks sum 5.
MENDED = (6, 3, 1)


@pytest.fixture
def runs(fixtures, tmp_path):
    shutil.copytree(fixtures / "lm-eval", tmp_path / "runs")
    return tmp_path / "runs/baseline", tmp_path / "runs/candidate"


def edit_samples(run, change):
    (path,) = run.glob("samples_add_one_2*")
    samples = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
    path.write_text("".join(json.dumps(sample) + "\n" for sample in change(samples)))


def test_lm_eval(runs):
    result = caba.compare(*runs)
    names = "add_one (exact_match,digits)", "add_one (exact_match,whole)", "add_one_cloze (acc)"
    assert summary(result) == dict.fromkeys(names, MENDED)
    assert "perplexity" in result.notes[0]
    summaries = [next(run.glob("results_*")) for run in runs]
    assert summary(caba.compare(*summaries)) == summary(result)
    reported = json.loads(summaries[1].read_text())["results"]["add_one"]["exact_match,whole"]
    assert result[names[1]].mean_scores[1] == pytest.approx(reported)
    narrowed = caba.compare(*runs, tasks="add_one", metric="whole", slice_by="parity")
    assert summary(narrowed) == {
        names[1]: MENDED,
        f"{names[1]} [even]": (3, 2, 0),
        f"{names[1]} [odd]": (3, 1, 1),
    }


def test_lm_eval_from_before_filters_were_named(runs):
    expected = summary(caba.compare(*runs))
    edit_samples(
        runs[1], lambda samples: [{k: s[k] for k in s if k not in ("filter", "metrics")} for s in samples]
    )
    assert summary(caba.compare(*runs)) == expected


def test_lm_eval_says_which_way_is_better(runs):
    for run in runs:
        path = next(run.glob("results_*"))
        edit_json(
            path, path, lambda document: document["higher_is_better"]["add_one"].update(exact_match=False)
        )
    assert summary(caba.compare(*runs))["add_one (exact_match,whole)"] == (6, 1, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda samples: [*samples, samples[0]], "1 item duplicated"),
        (lambda samples: samples[1:], "1 item unscored"),
        (lambda samples: [s for s in samples if s["doc_id"]], "1 item of .* missing from"),
        (lambda samples: [{**s, "doc_hash": "other"} for s in samples], "6 items with one content"),
        (lambda samples: [{**s, "exact_match": ["a", "b"]} for s in samples], "not an average"),
        (lambda _: [], "holds no samples"),
        (lambda _: [[1]], "line 1: not laid out as lm-eval"),
    ],
)
def test_lm_eval_faults(runs, change, message):
    edit_samples(runs[1], change)
    with pytest.raises(caba.InputError, match=message):
        caba.compare(*runs)


def test_lm_eval_files_out_of_place(runs, tmp_path):
    with pytest.raises(caba.InputError, match="more than one run of 'add_one'"):
        caba.compare(runs[0], runs[0].parent)
    with pytest.raises(caba.InputError, match="No item has a field 'class'"):
        caba.compare(*runs, slice_by="class")
    for run in runs:
        renamed = next(run.glob("samples_add_one_cloze*")).replace(tmp_path / "renamed.jsonl")
    with pytest.raises(caba.InputError, match="evaluated 'add_one_cloze', whose samples"):
        caba.compare(*runs)
    with pytest.raises(caba.InputError, match="Give it back its name"):
        caba.compare(renamed, renamed)


@pytest.mark.parametrize("candidate", ["candidate.eval", "candidate.json"])
def test_inspect_averages_epochs(fixtures, candidate):
    logs = fixtures / "inspect/baseline.eval", fixtures / "inspect" / candidate
    assert summary(caba.compare(*logs)) == {"add_one (match)": MENDED}
    assert summary(caba.compare(*logs, cluster="parity")) == {"add_one (match)": (2, 1, 0)}


def test_inspect_grades_and_retries(fixtures, tmp_path):
    def change(log):
        log["samples"].insert(0, {**log["samples"][0], "error": {"message": "retried"}})
        for sample, value in zip(log["samples"][1:], ["C", "P", "N", True, "0.25", "no"], strict=True):
            sample["scores"] = {"match": {"value": value}}

    edited = edit_json(fixtures / "inspect/candidate.json", tmp_path / "log.json", change)
    assert caba.compare(fixtures / "inspect/baseline.eval", edited)["add_one"].mean_scores == (0.5, 2.75 / 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.update(status="cancelled"), "status is 'cancelled'"),
        (lambda log: log["samples"][0].update(error={"message": "down"}), "1 item unscored"),
        (lambda log: log["samples"][0]["scores"]["match"].update(value=float("nan")), "1 item unscored"),
        (lambda log: log["samples"][0].update(input="2 + 2"), "1 item with one content"),
        (lambda log: log["samples"].pop(), "lacks 1 of the samples"),
        (lambda log: log.pop("samples"), "holds no samples"),
        (lambda log: log["samples"][0].pop("id"), "no field 'id'"),
    ],
)
def test_inspect_faults(fixtures, tmp_path, change, message):
    edited = edit_json(fixtures / "inspect/candidate.json", tmp_path / "log.json", change)
    with pytest.raises(caba.InputError, match=message):
        caba.compare(fixtures / "inspect/baseline.eval", edited)


def test_inspect_logs_that_hold_no_verdict(fixtures, tmp_path):
    baseline = fixtures / "inspect/baseline.eval"
    with pytest.raises(caba.InputError, match="none of the 2 samples"):
        caba.compare(baseline, fixtures / "inspect/crashing.eval")
    (tmp_path / "cut.eval").write_bytes(baseline.read_bytes()[:5000])
    with pytest.raises(caba.InputError, match="not a readable Inspect log"):
        caba.compare(baseline, tmp_path / "cut.eval")


def test_promptfoo_columns_and_repeats(fixtures):
    path = fixtures / "promptfoo/results.json"
    assert summary(caba.compare(f"{path}::0", f"{path}::1")) == {"promptfoo (success)": MENDED}
    assert summary(caba.compare(f"{path}::0", f"{path}::1", metric="exact")) == {"promptfoo (exact)": MENDED}
    for column in ("", "::echo", "::2"):
        with pytest.raises(caba.InputError, match=r"has the columns 0 \(echo\), 1 \(echo\)"):
            caba.compare(f"{path}{column}", f"{path}::1")


def test_promptfoo_across_files(fixtures, tmp_path):
    def second_column_renumbered(document):
        kept = [row for row in document["results"]["results"] if row["promptIdx"] == 1]
        document["results"]["results"] = [{**row, "testIdx": 99 - row["testIdx"]} for row in kept]

    path = fixtures / "promptfoo/results.json"
    other = edit_json(path, tmp_path / "other.json", second_column_renumbered)
    assert summary(caba.compare(f"{path}::0", other)) == {"promptfoo (success)": MENDED}
    edit_json(other, other, lambda document: document["results"]["results"][0].update(failureReason=2))
    with pytest.raises(caba.InputError, match="1 item unscored"):
        caba.compare(f"{path}::0", other)


def test_lerobot_by_task(tmp_path):
    for name, successes in (("b", [True, False, False]), ("c", [True, True, False])):
        metrics = {"successes": successes, "sum_rewards": [10.0 * s for s in successes], "video_paths": []}
        per_task = [{"task_group": "libero_10", "task_id": n, "metrics": metrics} for n in range(2)]
        (tmp_path / name).mkdir()
        (tmp_path / name / "eval_info.json").write_text(json.dumps({"per_task": per_task, "overall": {}}))
    result = caba.compare(tmp_path / "b", tmp_path / "c/eval_info.json")
    assert summary(result) == {f"libero_10/{n} (success)": (3, 1, 0) for n in range(2)}
    assert (result.verdict, result.more_pairs > 0, "unproved" in result.notes[0]) == ("defer", True, True)
    rewards = caba.compare(tmp_path / "b", tmp_path / "c", metric="sum_reward", score_range=(0, 10), margin=1)
    assert rewards["libero_10/0"].difference == pytest.approx(10 / 3)


def test_lerobot_by_seed(tmp_path):
    for name, seeds in (("b", [1000, 1001]), ("c", [1001, 1000])):
        episodes = [{"episode_ix": n, "seed": seed, "success": seed == 1000} for n, seed in enumerate(seeds)]
        (tmp_path / f"{name}.json").write_text(json.dumps({"per_episode": episodes}))
    result = caba.compare(tmp_path / "b.json", tmp_path / "c.json")
    assert (summary(result), result.notes) == ({"lerobot (success)": (2, 0, 0)}, ())


def test_public_samples(shared):
    folder = shared / "data/result-files"
    tuned, base = sorted(folder.glob("lm-eval/gsm8k_pair/samples_*"))
    assert caba.compare(base, tuned)["gsm8k"].lost == ("18",)
    unscored, scored = sorted(folder.glob("inspect/*.eval"))
    same = caba.compare(scored, scored)
    assert (summary(same), "same file" in same.notes[0]) == ({"popularity (match)": (10, 0, 0)}, True)
    for results, message in [
        ((base, folder / "lm-eval/gsm8k_single"), "3 items of .* missing from"),
        ((folder / "lm-eval/gsm8k_pair", base), "more than one run"),
        (sorted(folder.glob("inspect/arc_*")), "2 items of .*arc_sonnet.json missing"),
        ((unscored, scored), "none of the 10 samples"),
    ]:
        with pytest.raises(caba.InputError, match=message):
            caba.compare(*results)
