"""What a client does with each request."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors.torch
import torch
from flwr.app import RecordDict

from fedcip_client import training
from fedcip_client.bookmark import advance
from fedcip_client.marking import Region
from fedcip_client.seeding import seed_all
from fedcip_client.sensitivity import recorded_calls, sensitivities
from fedcip_client.strength import choose_levels
from fedcip_client.task import load_task, local_settings
from fedcip_client.updates import change_in_steps
from fedcip_client.weights import Flat, as_held, flat_of, load_into, save_model
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.secret import GarbageError, load_key
from fedcip_common.crypto import keys
from fedcip_common.kit.kits import FINAL_FILE, FIXED_FILE, ClientKit
from fedcip_common.ledger.records import ClientFault
from fedcip_common.model.layout import Layout, Weights
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import (
    Confirmation,
    Evaluation,
    FinalRequest,
    Joining,
    ModelRequest,
    TrainRequest,
    Upload,
)
from fedcip_common.randomness import source
from fedcip_common.watermark.stamp import stamped


@dataclass
class RefusalError(Exception):
    """The server learns the code. The detail stays in the client's log."""

    code: ClientFault
    detail: str


class Member:
    def __init__(self, kit: ClientKit, joining: bool = False) -> None:
        self._kit, self._terms = kit, kit.terms
        self._settings = local_settings(kit)
        self._task = load_task(kit, self._settings, joining)
        self._key = load_key(kit.secrets.ckks_key)
        self._cores = torch.get_num_threads()  # Encryption gets the cores that training does.
        self._region = Region(kit.terms, np.array(kit.secrets.positions, np.int64), kit.secrets.mark_key)

    @cached_property
    def _fixed(self) -> dict[str, torch.Tensor]:
        return safetensors.torch.load_file(self._kit.folder / FIXED_FILE)

    def join(self) -> Joining:
        return Joining(samples=len(self._task.train), triggers=self._task.triggers)

    def train(self, request: TrainRequest, content: RecordDict) -> tuple[Upload, Ciphertext]:
        if not (bookmark := advance(self._kit, request.bookmark)):
            raise RefusalError("bad-delivery", "The server's ledger has gone back. Its kit was restored.")
        received, evaluation = self._receive(request, content)
        if self._settings.keep_received:
            again = f"-after-gap-{bookmark.branch}" if bookmark.branch else ""
            path = self._kit.folder / "received" / f"round-{request.round:04}{again}.safetensors"
            save_model(path, self._task.model.state_dict(), self._terms)
        update, levels = self._learn(request, bookmark.branch, as_held(self._task.model, received))
        try:
            ciphertext = self._key.encrypt(update.cpu().numpy(), self._cores)
        except OverflowError as error:
            raise RefusalError("out-of-range", str(error)) from error
        upload = Upload(
            key_id=self._key.id,
            digest=ciphertext.digest,
            levels=levels,
            lingering=self._region.lingering(received, request.standing),
            evaluation=evaluation,
        )
        return upload, ciphertext

    def keep_final_copy(self, request: FinalRequest, content: RecordDict) -> Confirmation:
        advance(self._kit, request.bookmark)
        weights, evaluation = self._receive(request, content)
        state = self._task.model.state_dict()
        if self._terms.watermark.fingerprint:
            for name, values in stamped(self._terms.layout, weights).items():
                state[name].copy_(torch.as_tensor(values))
        save_model(self._kit.folder / FINAL_FILE, state, self._terms)
        return Confirmation(evaluation=evaluation)

    def _learn(
        self, request: TrainRequest, branch: int, received: Flat
    ) -> tuple[torch.Tensor, tuple[int, ...]]:
        """The marked update and the carriers' levels, both worked out on the model's device."""
        terms, layout, model = self._terms, self._terms.layout, self._task.model
        order = batch_order(terms.federation.seed, self._kit.secrets.name, request.round, branch)
        seed_all()
        with recorded_calls(model) as calls:
            training.train(model, self._task.train, terms.training, order, self._task.hooks)
        trained = flat_of(model, layout)
        _check_range(layout, trained)
        update = change_in_steps(
            layout,
            received,
            trained,
            request.share,
            np.random.default_rng(source("rounding").getrandbits(128)),
        )
        mark = terms.federation.schedule.mark_written_in(request.round, branch)
        self._region.write(update, received, trained, request.share, mark, mark not in request.standing)
        measured = sensitivities(model, calls) if terms.watermark.fingerprint else None
        return update, choose_levels(layout, trained, self._fixed, measured)

    def _receive(self, request: ModelRequest, content: RecordDict) -> tuple[Weights, Evaluation]:
        """Decrypt a delivery into the model. Mishaps are ruled out first, since garbage halts the run."""
        layout, model = self._terms.layout, self._task.model
        if request.key_id != self._key.id:
            raise RefusalError("wrong-key", "The delivery is under another key than this kit's.")
        try:
            ciphertext = wire.ciphertext_of(content, request.digest)
            if len(ciphertext.blocks) != layout.blocks:
                raise ValueError("it is not of the model's size")
            weights = layout.from_steps(self._key.decrypt(ciphertext, layout.size, self._cores))
        except ValueError as error:
            raise RefusalError("bad-delivery", f"Cannot use the delivery: {error}.") from error
        except GarbageError as error:
            raise RefusalError("off-grid", str(error)) from error
        load_into(model, layout, weights, self._fixed)

        is_marked = request.standing and self._terms.marks.bits
        matches = self._region.matches(weights, max(request.standing)) if is_marked else None
        return weights, Evaluation(
            tested=len(self._task.test),
            accuracy=training.accuracy(model, self._task.test, self._task.hooks),
            wmdacc=None if matches is None else matches / self._terms.marks.bits,
        )


def batch_order(seed: int, client: str, round_number: int, branch: int = 0) -> np.random.Generator:
    """A round that is repeated after a gap has another, so that the two sums share no update."""
    return np.random.default_rng(
        [seed, round_number, *keys.digest(client.encode())[:8], *[branch] * bool(branch)]
    )


def _check_range(layout: Layout, trained: Flat) -> None:
    """A value out of range could overflow, and spoil the sum for everyone."""
    for tensor in layout.packed:
        largest = float(torch.stack(trained[tensor.name].aminmax()).abs().max())
        if not np.isfinite(largest):
            raise RefusalError("not-finite", f"Training left NaN or infinity in {tensor.name}.")
        if largest > tensor.limit:
            detail = f"Training took {tensor.name} to {largest:g}, and its limit is {tensor.limit:g}."
            raise RefusalError("out-of-range", detail)
