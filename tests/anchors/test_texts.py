import json

import pytest

import caba
from caba._anchors import texts
from caba._anchors.texts import read_texts
from caba._files import records

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
RECORDS = [
    {"id": "007", "tag": "safety", "messages": CHAT},
    {"prompt": "2 + 2 =", "completion": " 4", "task": "sums"},
    {"prompt": "Once"},
    {"text": "One\u2028line\x85only"},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(tmp_path, content):
    (tmp_path / "a.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_texts(tmp_path / "a.jsonl")


def test_each_form_is_read(tmp_path):
    anchors = read(tmp_path, "\n".join(LINES))
    assert [(a.messages, a.prompt, a.completion) for a in anchors.items] == [
        (CHAT, "", ""),
        ([], "2 + 2 =", " 4"),
        ([], "Once", ""),
        ([], "", "One\u2028line\x85only"),
    ]
    assert anchors.ids == ["007", "1", "2", "3"]
    assert (anchors.tags, anchors.tasks) == (["safety", None, None, None], [None, "sums", None, None])


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n \n" + "\n\n".join(LINES) + "\n\n",
        "\r".join(LINES),
        "\n".join(json.dumps({key.title(): value for key, value in record.items()}) for record in RECORDS),
        "\n".join(json.dumps({"text": None, "tools": None, "source": "x", **record}) for record in RECORDS),
    ],
)
def test_how_the_file_was_saved_does_not_count(tmp_path, content):
    assert read(tmp_path, content).digest == read_texts(RECORDS).digest


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"messages": json.dumps(CHAT)},
        {
            "messages": [
                {"Role": "USER", "content": [{"type": "text", "text": "Hi"}]},
                {**CHAT[1], "tool_calls": None},
            ]
        },
    ],
)
def test_a_conversation_as_other_tools_write_it(record):
    assert read_texts([record]).items[0].messages == CHAT


def test_logged_tool_arguments_become_an_object():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "pay", "arguments": '{"sum": 3}'}}]}
    (anchor,) = read_texts([{"messages": [CHAT[0], call]}]).items
    assert anchor.messages[1]["tool_calls"][0]["function"]["arguments"] == {"sum": 3}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "not JSON"),
        ("[" * 5000, "not JSON"),
        ("[1]", "found a list"),
        ('{"question": "a"}', r"exactly one of .* \['question'\]"),
        ('{"prompt": "a", "text": "b"}', "it has 'prompt', 'text'"),
        ('{"prompt": "a", "response": "b"}', "name it 'completion'"),
        ('{"prompt": "a", "completion": 0}', "must be strings"),
        ('{"text": "a", "completion": "b"}', "goes with 'prompt'"),
        ('{"text": "a", "Text": "b"}', "appears twice"),
        ('{"id": " ", "text": "a"}', "the id is empty"),
        ('{"prompt": "a", "system": "b"}', "Write it as 'messages'"),
        ('{"prompt": "a", "tools": [{}]}', "Write it as 'messages'"),
        ('{"messages": [{"role": "human", "content": "a"}]}', "message 1: its 'role' is 'human'"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
    ],
)
def test_a_bad_record_names_its_line(tmp_path, line, cause):
    with pytest.raises(caba.InputError, match=rf"a\.jsonl, line 3\b.*{cause}"):
        read(tmp_path, f"{LINES[0]}\n\n{line}\n")


def test_a_bad_file(tmp_path):
    with pytest.raises(caba.InputError, match="not UTF-8"):
        read(tmp_path, LINES[0].encode("utf-16"))
    with pytest.raises(caba.InputError, match="name several anchors: '007'"):
        read(tmp_path, f"{LINES[0]}\n{LINES[0]}")
    with pytest.raises(caba.InputError, match="cannot be read"):
        read_texts(tmp_path / "missing.jsonl")


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("MOST_TEXTS", "more than 3 rows"),
        ("LONGEST_LINE", "longer than 3 char"),
        ("MOST_TEXT_BYTES", "the limit is"),
    ],
)
def test_limits(tmp_path, monkeypatch, limit, cause):
    monkeypatch.setattr(texts if limit == "MOST_TEXTS" else records, limit, 3)
    with pytest.raises(caba.InputError, match=cause):
        read(tmp_path, "\n".join(LINES))
