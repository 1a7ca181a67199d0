"""Seeded damage to a good file: to its bytes, to the values in its JSON, or to the members of its archive."""

import io
import json
import zipfile

TOKENS = [
    *(bytes([byte]) for byte in b"\0\xff\xc3\r\n\t \"',;|[]{}=.-#\\"),
    b"\xef\xbb\xbf", b"\xe2\x80\xa8", b"\\ud800", b"NaN", b"-Infinity", b"1e999", b"9" * 40, b"9" * 5000,
    b"null", b"true", b"__line__", b"^.*$", b"*", b"[" * 3000, b"\n\n", b"id", b"1979-05-27",
]  # fmt: skip
VALUES = [
    None, True, 0, -1, 1.5, 10**12, 10**400, float("nan"), float("inf"), "", " ", "x", "[", "\ud800", "\0",
    "^.*$", [], {}, [None], [[]], [{}], ["x"], [1, "x"], {"x": None}, {"": {}}, [[1], [1, 2]],
]  # fmt: skip


def of_bytes(content, random):
    for _ in range(random.choice([1, 1, 2, 4])):
        start = random.randrange(len(content) + 1)
        end = start + random.choice([0, 0, 1, 1, 3, 12, len(content)])
        filling = random.choice(
            [b"", random.randbytes(1), 2 * content[start:end], *random.choices(TOKENS, k=4)]
        )
        content = content[:start] + filling + content[end:]
    return content


def of_value(value, random):
    """Replace, drop or rename one part, at any depth."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.08:
        return random.choice(VALUES)
    value = value.copy()
    key, chance = (
        random.choice(list(value) if isinstance(value, dict) else range(len(value))),
        random.random(),
    )
    if chance < 0.1:
        del value[key]
    elif chance < 0.15 and isinstance(value, dict):
        value[random.choice([key.upper(), "", "__line__", "^.*$", "*", "\ud800"])] = value[key]
    else:
        value[key] = of_value(value[key], random)
    return value


def damaged(name, content, random):
    if content.startswith(b"PK") and random.random() < 0.7:
        return _of_archive(content, random)
    if name.endswith(".json") and random.random() < 0.8:
        return json.dumps(of_value(json.loads(content), random)).encode()
    if name.endswith(".jsonl") and random.random() < 0.8:
        lines = content.splitlines()
        chosen = random.randrange(len(lines))
        lines[chosen] = json.dumps(of_value(json.loads(lines[chosen]), random)).encode()
        return b"\n".join(lines)
    if name.endswith(".npy") and random.random() < 0.7:
        at = random.randrange(min(len(content), 128))
        return content[:at] + bytes([random.choice(b"\0\xff\x7f19-(),'OUf")]) + content[at + 1 :]
    return of_bytes(content, random)


def _of_archive(content, random):
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(out := io.BytesIO(), "w") as target:
        chosen = random.choice(source.namelist())
        for name in source.namelist():
            target.writestr(
                name, damaged(name, source.read(name), random) if name == chosen else source.read(name)
            )
    return out.getvalue()
