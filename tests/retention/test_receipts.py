import base64
import hashlib
import json
from pathlib import Path

import jsonschema
import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import caba
from caba._receipts.statement import json_schema

SCHEMA = json.loads((Path(__file__).parents[2] / "docs" / "receipt.schema.json").read_text())
KEPT = Path(__file__).parent / "kept_receipts"


def key_pair(folder, name):
    key = Ed25519PrivateKey.generate()
    private, public = folder / f"{name}.pem", folder / f"{name}.pub"
    private.write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    public.write_bytes(key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo))
    return private, public


@pytest.fixture
def signed(cli, heads, tmp_path):
    private, heads.public = key_pair(tmp_path, "ours")
    assert cli(*heads.gate, "--key", private).status == 0
    heads.receipt = heads.out / "receipt.json"
    return heads


def test_the_published_schema_is_the_current_one():
    assert json_schema() == SCHEMA, "Run: make schema"


@pytest.mark.parametrize("budget", [0.05, 1e-9])
def test_a_receipt_is_a_statement_that_fits_the_schema(heads, budget):
    result = caba.gate(
        heads.current, heads.candidate, heads.anchors, budget=budget, out=heads.out, trace=True
    )
    statement = json.loads((heads.out / "receipt.json").read_text())
    record = statement["predicate"]

    jsonschema.validate(statement, SCHEMA)
    assert statement == result.receipt
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert [witness["step"] for witness in record["witnesses"]] == [
        k / 20 for k in range(20, 0, -1) if k / 20 > result.step
    ]
    assert record["anchors"]["queries"] == 20
    assert record["arithmetic"]["allowance_is"] == "proved"
    digest = hashlib.sha256(heads.current.read_bytes()).hexdigest()
    assert (
        record["models"]["current"]["digest"] == hashlib.sha256(f"{digest}  model.npz\n".encode()).hexdigest()
    )


def test_the_signature_follows_the_dsse_specification(signed):
    envelope = json.loads(signed.receipt.read_text())
    payload = base64.b64decode(envelope["payload"])
    message = b"DSSEv1 28 application/vnd.in-toto+json %d %s" % (len(payload), payload)

    pem.load_pem_public_key(signed.public.read_bytes()).verify(
        base64.b64decode(envelope["signatures"][0]["sig"]), message
    )
    digest = hashlib.sha256((signed.out / "model.npz").read_bytes()).hexdigest()
    assert json.loads(payload)["subject"] == [{"name": "model.npz", "digest": {"sha256": digest}}]


def test_the_signer_is_reported_apart_from_integrity(cli, signed, tmp_path):
    _, other = key_pair(tmp_path, "theirs")
    assert cli("verify", signed.receipt, "--json").json["signer"] == "unchecked"
    assert "NOT CHECKED" in cli("verify", signed.out).out
    assert (
        cli("verify", signed.receipt, "--trust", other, "--trust", signed.public, "--json").json["signer"]
        == "trusted"
    )
    assert cli("verify", signed.receipt, "--trust", other).status == 5


def test_an_unsigned_receipt_fails_where_a_signer_is_required(cli, signed):
    cli(*signed.gate)
    assert cli("verify", signed.receipt).status == 0
    assert cli("verify", signed.receipt, "--trust", signed.public).status == 5


@pytest.mark.parametrize(
    "tamper",
    [
        lambda envelope, payload: (
            envelope | {"payload": base64.b64encode(payload.replace(b"helps", b"hurts")).decode()}
        ),
        lambda envelope, _: envelope | {"signatures": []},
        lambda envelope, _: envelope | {"signatures": 1},
        lambda envelope, _: envelope | {"payloadType": "text/plain"},
        lambda _, payload: json.loads(payload),
    ],
)
def test_a_changed_envelope_exits_5(cli, signed, tamper):
    envelope = json.loads(signed.receipt.read_text())
    signed.receipt.write_text(json.dumps(tamper(envelope, base64.b64decode(envelope["payload"]))))
    assert cli("verify", signed.receipt).status == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda out: (out / "model.npz").write_bytes(b"other"), "changed: 'model.npz'"),
        (lambda out: (out / "model.npz").unlink(), "missing: 'model.npz'"),
        (lambda out: (out / "config.json").write_text("{}"), "not in the receipt: 'config.json'"),
    ],
)
def test_a_changed_model_exits_5(cli, signed, change, cause):
    change(signed.out)
    run = cli("verify", signed.receipt)
    assert run.status == 5
    assert cause in run.err


def test_a_receipt_kept_elsewhere_is_checked_against_a_named_folder(cli, signed, tmp_path):
    (signed.out / "README.md").write_text("A model card")
    moved = signed.receipt.rename(tmp_path / "march.json")
    assert cli("verify", moved, "--model", signed.out).status == 0


@pytest.mark.parametrize(
    ("edit", "status"),
    [
        (lambda record: record.update(step=1.0), 5),
        (lambda record: record.update(verdict="reject"), 5),
        (lambda record: record["contract"].update(budget=1.0), 5),
        (lambda record: record["measurement"].update(worst_kl=0.06), 5),
        (lambda record: record["measurement"].update(worst_kl="NaN"), 5),
        (lambda record: record["witnesses"].pop(), 5),
        (lambda record: record["witnesses"][0].update(kl=0.0), 5),
        (lambda record: record["anchors"].update(count=0), 5),
        (lambda record: record["models"]["current"].update(digest="0" * 64), 5),
        (lambda record: record.update(waived=True), 5),
        (lambda record: record.update(format_version=2), 2),
    ],
)
def test_an_unsigned_receipt_must_agree_with_itself(cli, heads, edit, status):
    statement = caba.gate(heads.current, heads.candidate, heads.anchors, out=heads.out).receipt
    edit(statement["predicate"])
    (heads.out / "receipt.json").write_text(json.dumps(statement))
    assert cli("verify", heads.out).status == status


@pytest.mark.parametrize("content", [None, b"", b'{"payload": "ab', b"[" * 100_000])
def test_an_unreadable_receipt_exits_2(cli, tmp_path, content):
    if content is not None:
        (tmp_path / "receipt.json").write_bytes(content)
    assert cli("verify", tmp_path).status == 2


@pytest.mark.parametrize("folder", sorted(KEPT.glob("v*")), ids=lambda folder: folder.name)
def test_receipts_of_every_released_format_still_verify(folder):
    result = caba.verify(folder, trust=KEPT / "signer.pub")
    assert (result.signer, result.verdict) == ("trusted", folder.name.partition("-")[2])
