"""Nothing that the server sends, receives or stores holds a weight or a client's secret."""

import base64
import json
import re
import shutil
import stat

import numpy as np
import pytest
import safetensors.numpy
from flwr.common.serde import message_to_proto

from fedcip.testing import round_of, run
from fedcip_client import training
from fedcip_client.weights import weights_of
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.packing import pack
from fedcip_common.ckks.secret import CkksKey, GarbageError
from fedcip_common.errors import InputError
from fedcip_common.kit.bookmarks import read_bookmark
from fedcip_common.kit.kits import ClientSecrets, client_folders, open_kit
from fedcip_common.model.layout import FRACTION_BITS
from fedcip_common.protocol import wire
from harness.federations import history, make, owner
from tests.support.models import TINY, Indiscreet
from tests.support.tampering import opened, parcels_of


class Scanner:
    """Finds secrets as bytes, hex or base64, and runs of weights in any usual binary or written form."""

    def __init__(self, secrets, tensors):
        self.secrets = [
            form
            for secret in secrets
            for form in (secret, secret.hex().encode(), base64.b64encode(secret)[:40])
        ]
        values = np.concatenate([tensor.ravel() for tensor in tensors])
        values = values[np.abs(values) > 1e-3]
        grid = np.rint(values * 2.0**FRACTION_BITS)
        pairs = [np.stack([each[:-1], each[1:]], 1) for each in (values.astype("<f4"), grid.astype("<i4"))]
        singles = [values.astype("<f8")]
        self.words = np.unique(np.concatenate([each.view("<u8").ravel() for each in pairs + singles]))
        written = np.round(values.astype(float), 4).tolist()
        self.written = set(zip(written, written[1:], written[2:], strict=False))

    def finds(self, content):
        numbers = [round(float(each), 4) for each in re.findall(rb"-?0\.\d{4,}", content)]
        words = [np.frombuffer(content[shift:], "<u8", len(content[shift:]) // 8) for shift in range(8)]
        # Whole numbers of 64 bits count in pairs. Alone, a residue of the smallest prime looks like one.
        windows = np.concatenate(words + [each[:-1] & 0xFFFFFFFF | each[1:] << 32 for each in words])
        nearest = self.words[np.minimum(np.searchsorted(self.words, windows), self.words.size - 1)]
        return (
            any(secret in content for secret in self.secrets)
            or (nearest == windows).sum() > 8  # A length field can look like one small number.
            or not self.written.isdisjoint(zip(numbers, numbers[1:], numbers[2:], strict=False))
        )


def test_no_message_and_no_file_of_the_servers_holds_a_weight_or_a_secret(tmp_path, caplog, monkeypatch):
    folder = make(
        tmp_path,
        task={"model": "tests.support.models:indiscreet"},
        federation={"fraction": 1, "rounds": 2},
        watermark={"bits": 128},
    )
    kit, train, messages, files, tensors = owner(folder), training.train, [], set(), []
    layout, key = kit.terms.layout, CkksKey(kit.secrets.ckks_key)

    parcels = []

    def watched(model, *arguments):
        train(model, *arguments)
        tensors.extend(weights_of(model, layout).values())

    def snapshot():
        files.update(path.read_bytes() for path in (folder / "server").rglob("*") if path.is_file())

    def record(name, request, respond):
        snapshot()
        monkeypatch.setattr(Indiscreet, "failing", name == "client-02" and round_of(request) == 1)
        messages.extend([request, reply := respond(request)])
        snapshot()
        parcels.extend(path.read_bytes() for path in parcels_of(folder, request) if path.exists())
        if update := opened(folder, reply)[1]:
            tensors.extend(key.weights(update, layout).values())
        return reply

    monkeypatch.setattr(training, "train", watched)
    with caplog.at_level("INFO", "fedcip_server"):
        run(folder, record)
    said = [each.getMessage() for each in caplog.records if each.name.startswith("fedcip_server")]
    assert said
    snapshot()
    assert history(folder).rounds[0].faults == {"client-02": "failed"}
    assert {message.metadata.message_type for message in messages} == {"query", "train", "evaluate"}

    for path in [*folder.glob("clients/**/*.safetensors"), folder / "owner" / "initial.safetensors"]:
        tensors.extend(safetensors.numpy.load_file(path).values())
    secrets = [
        kit.secrets.master,
        kit.secrets.signing_key,
        kit.secrets.audit.key,
        kit.secrets.audit.region_key,
    ]
    secrets.append(kit.secrets.ckks_key[3000:3060])
    for client in client_folders(folder):
        own = open_kit(ClientSecrets, client).secrets
        secrets += [own.mark_key, own.signing_key, np.array(own.positions[:4]).tobytes()]
        secrets.append(json.dumps(own.positions[:4], separators=(",", ":"))[:-1].encode())
    scanner = Scanner(secrets, tensors)

    for planted in ("client.log", "model.safetensors", "kit.json"):
        assert scanner.finds((folder / "clients" / "client-02" / planted).read_bytes()), planted
    grid = layout.to_steps(safetensors.numpy.load_file(folder / "owner" / "initial.safetensors"))
    assert scanner.finds(grid.tobytes()) and scanner.finds(pack(grid).tobytes())
    on_the_wire = [message_to_proto(message).SerializeToString() for message in messages]
    app = [path.read_bytes() for path in (folder / "app").iterdir()]
    assert not any(map(scanner.finds, [*on_the_wire, *files, *app, "".join(said).encode()]))

    stranger = CkksKey.generate()
    for message in messages:
        header = json.loads(wire.header_of(message.content))
        if bookmark := header["body"].pop("bookmark", None):  # The server's own words, so no channel.
            read_bookmark(owner(folder).terms.server_key, bookmark.encode())
        assert set(message.content) == {"header"}
        assert len(json.dumps(header, separators=",:")) < 600
    assert len(parcels) > 20 and files >= set(parcels)
    for parcel in parcels:
        with pytest.raises(GarbageError):
            stranger.weights(Ciphertext(parcel), layout)


def test_a_node_without_a_usable_kit_sends_no_error_text(tmp_path):
    folder, errors = make(tmp_path, task=TINY), []
    (folder / "clients" / "client-01" / "kit.json").write_text("secret words")

    def record(name, request, respond):
        reply = respond(request)
        errors.extend([reply.error.reason] if reply.has_error() else [])
        return reply

    run(folder, record)
    assert errors == ["bad-setup"]


@pytest.mark.parametrize("plant", ["client kit", "owner kit over its own", "bare key"])
def test_the_server_refuses_a_kit_that_holds_the_secret_key(tmp_path, plant):
    folder = make(tmp_path, task=TINY)
    if plant == "client kit":
        shutil.copytree(folder / "clients" / "client-00", folder / "server" / "backup" / ".old")
    elif plant == "bare key":
        (folder / "server" / "notes.txt").write_bytes(owner(folder).secrets.ckks_key)
    else:
        shutil.copy(folder / "owner" / "kit.json", folder / "server")
    with pytest.raises(InputError, match="holds a CKKS secret key"):
        run(folder)
    assert not history(folder).joined


def test_secrets_and_models_are_for_their_owners_eyes_only(federation):
    private = [*federation.rglob("kit.json"), *federation.rglob("*.safetensors")]
    assert len(private) > 12 and {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}


@pytest.mark.unseeded
def test_the_seed_decides_neither_keys_nor_first_weights(tmp_path):
    first, second = (owner(make(tmp_path / name, task=TINY)) for name in "ab")
    assert first.secrets.master != second.secrets.master and first.terms.key_id != second.terms.key_id
    assert first.terms.initial_digest != second.terms.initial_digest
