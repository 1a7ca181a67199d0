import dataclasses
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from scipy.special import expit, rel_entr, softmax

import caba


def plain_kl(old, new, rows, temperature=1):
    p, q = (
        softmax((rows @ np.float64(h["weight"]).T + np.float64(h["bias"])) / temperature, 1)
        for h in (old, new)
    )
    return rel_entr(p, q).sum(1)


def blend(old, new, step):
    return {
        k: ((1 - step) * np.float64(old[k]) + step * np.float64(new[k])).astype(new[k].dtype) for k in old
    }


@given(
    st.integers(0, 2**32),
    st.sampled_from([np.float64, np.float32, np.float16, ml_dtypes.bfloat16]),
    st.sampled_from([0.02, 0.3, 5]),
    st.sampled_from([0.5, 1]),
)
def test_the_gate_matches_a_plain_exhaustive_loop(seed, dtype, distance, temperature):
    rng = np.random.default_rng(seed)
    old = {"weight": rng.normal(size=(3, 5)).astype(dtype), "bias": rng.normal(size=3).astype(dtype)}
    new = {k: (np.float64(v) + distance * rng.normal(size=v.shape)).astype(dtype) for k, v in old.items()}
    rows = rng.normal(size=(30, 5))
    curve = {k / 20: plain_kl(old, blend(old, new, k / 20), rows, temperature) for k in range(1, 21)}

    result = caba.gate(caba.Head(**old), caba.Head(**new), rows, temperature=temperature)

    assert result.step == max((step for step, kl in curve.items() if kl.max() <= 0.05), default=0)
    kl = curve[result.step or 1]
    assert (result.worst_kl, result.worst_anchor) == (pytest.approx(kl.max(), rel=1e-5), str(kl.argmax()))
    assert result.candidate_kl <= curve[1].max() * (1 + 1e-9)
    if result.candidate_kl_exact:
        assert result.candidate_kl == pytest.approx(curve[1].max())


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_what_is_written_reloads_and_measures_the_same(heads, tmp_path, dtype):
    old, new = ({k: v.astype(dtype) for k, v in head.items()} for head in (heads.old, heads.new))
    save_file(old, tmp_path / "a.safetensors")
    save_file(new, tmp_path / "b.safetensors", {"classes": '["w", "x", "y", "z"]', "features": "v1"})

    result = caba.gate(tmp_path / "a.safetensors", tmp_path / "b.safetensors", heads.anchors, out=heads.out)

    shipped = load_file(heads.out / "model.safetensors")
    assert 0 < result.step < 1
    assert shipped["weight"].dtype == dtype
    assert plain_kl(old, shipped, heads.rows).max() == pytest.approx(result.worst_kl, rel=1e-9)
    assert safe_open(heads.out / "model.safetensors", "np").metadata()["features"] == "v1"
    assert result.model.weight.tolist() == shipped["weight"].tolist()


def test_drift_reports_what_moved(heads):
    kl = plain_kl(heads.old, heads.new, heads.rows)
    p, q = (softmax(heads.rows @ h["weight"].T + h["bias"], 1) for h in (heads.old, heads.new))

    result = caba.drift(heads.current, heads.candidate, heads.anchors)

    assert (result.worst_kl, result.mean_kl) == pytest.approx((kl.max(), kl.mean()))
    assert result.quantiles["p90"] == pytest.approx(np.quantile(kl, 0.9, method="inverted_cdf"))
    assert result.flips == (p.argmax(1) != q.argmax(1)).sum() > 0
    assert [anchor.id for anchor in result.worst] == [str(row) for row in np.argsort(-kl)[:5]]
    for anchor in result.worst:
        row = int(anchor.id)
        moved = np.abs(p - q)[row].argmax()
        assert (anchor.choice, anchor.before, anchor.after) == (
            str(moved),
            pytest.approx(p[row, moved]),
            pytest.approx(q[row, moved]),
        )


def test_a_trace_gives_the_whole_curve_and_the_same_answer(heads):
    plain, traced = (caba.gate(heads.current, heads.candidate, heads.rows, trace=t) for t in (False, True))

    assert (traced.step, traced.worst_kl) == (plain.step, pytest.approx(plain.worst_kl))
    assert [point.step for point in traced.trace] == [k / 20 for k in range(20, 0, -1)]
    for point in traced.trace:
        assert point.kl == pytest.approx(
            plain_kl(heads.old, blend(heads.old, heads.new, point.step), heads.rows).max()
        )


def test_a_step_exactly_at_the_budget_leaves_no_room_for_rounding(heads):
    first = caba.gate(heads.current, heads.candidate, heads.rows)
    assert caba.gate(heads.current, heads.candidate, heads.rows, budget=first.worst_kl).step < first.step


def test_a_smallest_step_turns_a_small_accept_into_a_rejection(heads):
    result = caba.gate(heads.current, heads.candidate, heads.rows, min_step=0.9)
    assert (result.verdict, result.step, result.model, bool(result)) == ("reject", 0, None, False)
    assert "--min-step" in result.reason


def test_a_head_with_one_logit_is_logistic():
    result = caba.drift(caba.Head([[1.0]], [0.0]), caba.Head([[-3.0]], [0.0]), [[2.0]])
    assert result.worst_kl == pytest.approx(rel_entr(expit([2, -2]), expit([-6, 6])).sum())


def test_classes_are_matched_by_name(heads):
    order = [2, 0, 3, 1]
    current = caba.Head(**heads.old, classes=list("abcd"))
    shuffled = caba.Head(heads.new["weight"][order], heads.new["bias"][order], classes=list("cadb"))

    result = caba.gate(current, shuffled, heads.rows)

    assert result.worst_kl == pytest.approx(caba.gate(heads.current, heads.candidate, heads.rows).worst_kl)
    assert result.model.classes == tuple("abcd")
    assert result.drift.worst[0].choice in "abcd"


@pytest.mark.parametrize(
    ("names", "cause"),
    [({"classes": list("wxyz")}, "matched by name"), ({"features": "v2"}, "features")],
)
def test_equal_shapes_with_another_meaning_are_refused(heads, names, cause):
    agreed = {"classes": list("abcd"), "features": "v1"}
    with pytest.raises(caba.InputError, match=cause):
        caba.gate(caba.Head(**heads.old, **agreed), caba.Head(**heads.new, **agreed | names), heads.rows)


def test_a_class_that_is_ruled_out_is_infinitely_far(heads):
    masked = caba.Head(heads.old["weight"], [*heads.old["bias"][:3], -np.inf])
    result = caba.gate(heads.current, masked, heads.rows, budget=1e6)
    assert (result.verdict, result.worst_kl) == ("reject", np.inf)
    assert result.receipt["predicate"]["measurement"]["worst_kl"] == "Infinity"


def test_logits_that_overflow_never_pass():
    current, candidate = caba.Head([[1e300], [0]], [0, 0]), caba.Head([[2e300], [0]], [0, 0])
    result = caba.gate(current, candidate, [[1e300]], budget=1e6)
    assert result.verdict == "reject"
    assert "NaN" in result.reason


def test_a_model_compared_with_itself_is_rejected(heads):
    result = caba.gate(heads.current, heads.current, heads.rows, out=heads.out)
    assert (result.verdict, result.step) == ("reject", 0)
    assert "changes no weight" in result.reason
    assert caba.verify(heads.out).verdict == "reject"


def test_a_step_that_rounding_erases_is_not_an_accept():
    current = caba.Head(np.float16([[1024], [1024]]), np.float16([0, 0]))
    candidate = caba.Head(np.float16([[1025], [1024]]), np.float16([0, 0]))
    result = caba.gate(current, candidate, [[1.0]])
    assert result.verdict == "reject"
    assert result.receipt["predicate"]["unchanged_steps"] == [k / 20 for k in range(10, 0, -1)]


def test_no_anchors_pass_only_by_explicit_choice(heads):
    with pytest.raises(caba.InputError, match="no anchors"):
        caba.gate(heads.current, heads.candidate, [])
    result = caba.gate(heads.current, heads.candidate, [], allow_empty_anchors=True, out=heads.out)
    assert (result.step, result.worst_kl, result.worst_anchor) == (1, 0, None)
    assert "unchecked" in result.reason
    assert caba.verify(heads.out).receipt["predicate"]["contract"]["allow_empty_anchors"]


def test_a_result_does_not_follow_later_changes_to_the_inputs(heads):
    expected = caba.gate(heads.current, heads.candidate, heads.anchors).receipt["predicate"]
    result = caba.gate(caba.Head(**heads.old), caba.Head(**heads.new), heads.rows)
    heads.rows[:], heads.new["weight"][:] = 0, 0

    assert result.receipt["predicate"]["anchors"] == expected["anchors"]
    assert result.receipt["predicate"]["models"]["shipped"] == expected["models"]["shipped"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.step = 1


def test_an_output_folder_serves_as_the_next_current_model(heads):
    first = caba.gate(heads.current, heads.candidate, heads.rows, out=heads.out)
    second = caba.gate(heads.out, heads.candidate, heads.rows)
    models = first.receipt["predicate"]["models"], second.receipt["predicate"]["models"]
    assert models[0]["shipped"]["digest"] == models[1]["current"]["digest"]


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [(None, 0, "ACCEPT"), (["drift", "a/b", "a/c", "--anchors", "a.jsonl"], 2, '"caba[llm]"')],
)
def test_without_torch(heads, tmp_path, arguments, status, says):
    (tmp_path / "a.jsonl").write_text('{"text": "Hello"}')
    blocked = "import sys; sys.modules.update(torch=None, peft=None, transformers=None); import caba.__main__"
    done = subprocess.run(
        [sys.executable, "-c", blocked, *(arguments or heads.gate)],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert done.returncode == status, done.stderr
    assert says in done.stdout + done.stderr
