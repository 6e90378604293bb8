"""What a client does with each request."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import safetensors.torch
import torch

from fedcip_client import figures, training
from fedcip_client.bookmark import advance
from fedcip_client.hooks import Context
from fedcip_client.journal import OwnMetrics, note_error, note_metrics
from fedcip_client.marking import Region
from fedcip_client.seeding import seed_all
from fedcip_client.sensitivity import recorded_calls, sensitivities
from fedcip_client.settings import local_settings
from fedcip_client.strength import choose_levels
from fedcip_client.task import load_task
from fedcip_client.updates import change_in_steps
from fedcip_client.weights import (
    Flat,
    as_held,
    changed,
    final_state,
    flat_of,
    load_into,
    save_model,
    travelling,
    unfrozen,
    with_server_rate,
)
from fedcip_common.ckks.secret import GarbageError, load_key
from fedcip_common.config.steering import Steering
from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import FINAL_FILE, FIXED_FILE, ClientKit
from fedcip_common.ledger.records import ClientFault
from fedcip_common.model.layout import VALUE_BITS, Layout, Weights
from fedcip_common.protocol.messages import (
    Assessment,
    Confirmation,
    FinalRequest,
    Joining,
    ModelRequest,
    TrainRequest,
    Upload,
)
from fedcip_common.protocol.parcels import Parcels, read_parcel, write_parcel
from fedcip_common.randomness import source

DIVERGED = 2**VALUE_BITS


@dataclass
class RefusalError(Exception):
    """The server learns the code. The detail stays in the client's log."""

    code: ClientFault
    detail: str


class Member:
    def __init__(self, kit: ClientKit, parcels: Parcels, joining: bool = False) -> None:
        self._kit, self._terms, self._parcels = kit, kit.terms, parcels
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

    def train(self, request: TrainRequest) -> Upload:
        if not (bookmark := advance(self._kit, request.bookmark)):
            raise RefusalError("bad-delivery", "The server's ledger has gone back. Its kit was restored.")
        settings, weights = self._steering(request), self._receive(request)
        if self._settings.keep_received:
            again = f"-after-gap-{bookmark.branch}" if bookmark.branch else ""
            path = self._kit.folder / "received" / f"round-{request.round:04}{again}.safetensors"
            save_model(path, self._task.model.state_dict(), self._kit)
        received = as_held(self._task.model, weights)
        context = self._context(request, settings, received).in_round(request.round, settings.rounds)
        evaluation = self._evaluate(context, settings)
        update, levels, result = self._learn(request, bookmark.branch, received, context)
        try:
            blocks = self._key.encrypt(update.cpu().numpy(), self._terms.layout.blocks, self._cores)
            label = write_parcel(self._parcels.upload(request.nonce), blocks)
        except OverflowError as error:
            raise RefusalError("out-of-range", str(error)) from error
        trained = self._unless_failing(lambda: figures.of_training(result, settings.evaluation))
        self._note(context, evaluation, trained)
        return Upload(
            key_id=self._key.id,
            digest=label.digest,
            levels=levels,
            lingering=self._region.lingering(weights, request.standing),
            assessment=self._assessment(request, weights, evaluation, settings),
            training=figures.sendable(trained, settings.evaluation.train_names),
        )

    def keep_final_copy(self, request: FinalRequest) -> Confirmation:
        advance(self._kit, request.bookmark)
        settings, weights = self._steering(request), self._receive(request)
        save_model(
            self._kit.folder / FINAL_FILE, final_state(self._task.model, self._terms, weights), self._kit
        )
        context = self._context(request, settings, as_held(self._task.model, weights))
        self._note(context, evaluation := self._evaluate(context, settings), {})
        return Confirmation(assessment=self._assessment(request, weights, evaluation, settings))

    def _steering(self, request: ModelRequest) -> Steering:
        try:
            return (
                request.amendment.verified(self._terms.owner_key)
                if request.amendment
                else self._terms.steering()
            )
        except ValueError as error:
            raise RefusalError("bad-delivery", f"The amendment is not the owner's: {error}.") from error

    def _context(self, request: ModelRequest, settings: Steering, received: Flat) -> Context:
        context = Context.of(self._kit, self._kit.secrets.name, settings.training)
        return replace(
            context,
            received=travelling(self._task.model, received),
            rounds=settings.rounds,
            config=request.config,
        )

    def _learn(
        self, request: TrainRequest, branch: int, received: Flat, context: Context
    ) -> tuple[torch.Tensor, tuple[int, ...], object]:
        """The marked update and the carriers' levels, both worked out on the model's device, and metrics."""
        terms, layout, model = self._terms, self._terms.layout, self._task.model
        order = batch_order(terms.federation.seed, self._kit.secrets.name, request.round, branch)
        seed_all()
        with recorded_calls(model) as calls:
            result = training.train(model, self._task.train, context, order, self._task.hooks)
        self._check_fixed()
        with unfrozen(model, layout.spans):  # First, so that its gradients are gone when the update is made.
            measured = sensitivities(model, calls) if terms.watermark.fingerprint else None
        trained = with_server_rate(
            layout, received, flat_of(model, layout), context.settings.server_learning_rate
        )
        trained, clipped = within_range(layout, trained)
        if clipped:
            detail = f"Weights of {', '.join(clipped[:5])} have grown to their limit, and are held there."
            note_error(self._kit, "warning", detail)
        update = change_in_steps(
            layout,
            received,
            trained,
            request.share,
            np.random.default_rng(source("rounding").getrandbits(128)),
        )
        mark = terms.schedule(context.rounds).mark_written_in(request.round, branch)
        self._region.write(update, received, trained, request.share, mark, mark not in request.standing)
        return update, choose_levels(layout, trained, self._fixed, measured), result

    def _check_fixed(self) -> None:
        """What stays with the clients is put back in each round, so a change to it would be lost."""
        if names := changed(self._task.model, self._fixed):
            detail = (
                f"Training changed {', '.join(names[:5])}, which the kits hold as fixed, so it would be "
                "lost in each round. The owner must list that in task.averaged, and make new kits."
            )
            if self._terms.format != "fedcip-terms/1":
                raise RefusalError("bad-setup", detail)
            note_error(self._kit, "warning", detail)

    def _evaluate(self, context: Context, settings: Steering) -> dict[str, float]:
        task = self._task
        return self._unless_failing(
            lambda: figures.of_evaluation(
                training.evaluate(task.model, task.test, context, task.hooks), settings.evaluation
            )
        )

    def _unless_failing(self, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """No metric is worth keeping a member from training, or from its final copy."""
        try:
            return measure()
        except Exception as error:  # The user's code may raise anything.
            note_error(
                self._kit,
                "no metrics",
                str(error) if isinstance(error, InputError) else traceback.format_exc(),
            )
            return {}

    def _note(self, context: Context, *both: dict[str, float]) -> None:
        evaluation, trained = (figures.sendable(each, list(each)) for each in both)
        note_metrics(
            self._kit,
            OwnMetrics(round=context.round, rounds=context.rounds, evaluation=evaluation, training=trained),
        )

    def _assessment(
        self, request: ModelRequest, weights: Weights, evaluation: dict[str, float], settings: Steering
    ) -> Assessment:
        is_marked = request.standing and self._terms.marks.bits
        matches = self._region.matches(weights, max(request.standing)) if is_marked else None
        return Assessment(
            tested=len(self._task.test),
            metrics=figures.sendable(evaluation, settings.evaluation.names),
            wmdacc=None if matches is None else matches / self._terms.marks.bits,
        )

    def _receive(self, request: ModelRequest) -> Weights:
        """Decrypt a delivery into the model. Mishaps are ruled out first, since garbage halts the run."""
        layout, model = self._terms.layout, self._task.model
        if request.key_id != self._key.id:
            raise RefusalError("wrong-key", "The delivery is under another key than this kit's.")
        try:
            ciphertext = read_parcel(self._parcels.delivery(request.nonce), request.digest)
            weights = self._key.weights(ciphertext, layout, self._cores)
        except ValueError as error:
            raise RefusalError("bad-delivery", f"Cannot use the delivery: {error}.") from error
        except GarbageError as error:
            raise RefusalError("off-grid", str(error)) from error
        load_into(model, layout, weights, self._fixed)
        return weights


def batch_order(seed: int, client: str, round_number: int, branch: int = 0) -> np.random.Generator:
    """A round that is repeated after a gap has another, so that the two sums share no update."""
    return np.random.default_rng(
        [seed, round_number, *keys.digest(client.encode())[:8], *[branch] * bool(branch)]
    )


def within_range(layout: Layout, trained: Flat) -> tuple[Flat, list[str]]:
    """A value out of range could overflow, and spoil the sum for everyone. A healthy run may reach a narrow
    tensor's limit, so that is clipped, and named."""
    clipped = {}
    for tensor in layout.packed:
        largest = float(torch.stack(trained[tensor.name].aminmax()).abs().max())
        if not np.isfinite(largest):
            raise RefusalError("not-finite", f"Training left NaN or infinity in {tensor.name}.")
        if largest > (most := max(tensor.limit, DIVERGED * tensor.narrow)):
            raise RefusalError(
                "out-of-range", f"Training took {tensor.name} to {largest:g}, and its limit is {most:g}."
            )
        if largest > tensor.limit:
            clipped[tensor.name] = trained[tensor.name].clamp(-tensor.limit, tensor.limit)
    return trained | clipped, list(clipped)
