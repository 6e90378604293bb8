"""Changes the settings of a federation that exists.

Those that steer the run go to the server as an order. Paths, code and devices belong to each host, and are
changed in the kits at hand. The others are fixed, since evidence and kits rest on them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fedcip.owner.view import View, opened
from fedcip.provisioning import like, store_config, stored_config
from fedcip.provisioning.members import server_settings, settings_of
from fedcip_common.config.loading import Section, load_settings
from fedcip_common.config.models import MAX_ADDITIONS, Config, LocalSettings, ServerSettings, Sources
from fedcip_common.config.schedule import drawn_size
from fedcip_common.config.steering import Steering
from fedcip_common.errors import InputError
from fedcip_common.kit import kits
from fedcip_common.kit.paths import Paths, without_paths
from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import Amended
from fedcip_common.watermark.marks import bits_needed
from fedcip_server.kit import read_server_settings

AMENDABLE = (
    *(f"federation.{field.alias}" for field in Steering.model_fields.values()),
    *(f"task.{field.alias}" for field in Sources.model_fields.values()),
    *("training.", "evaluation.", "server.", "simulation."),
)


@dataclass(frozen=True)
class Amendment:
    changed: dict[str, tuple[object, object]]
    """Each setting, with its old and its new value."""
    order: Path | None
    """None if nothing that steers the run has changed."""

    def describe(self) -> str:
        lines = (f"Amended {name}: {old!r} is now {new!r}." for name, (old, new) in self.changed.items())
        return "\n".join(lines) or "The settings are as they were."


def amend(config: Config, federation: Path, handover: Path | None = None) -> Amendment:
    with opened(federation, handover) as view:
        kit, history, before = view.kit, view.known_history(), stored_config(view.kit.folder)
        config = like(before, config)
        changed, order = config.changes_from(before), None
        require_amendable(federation, changed)
        if config.steering != kit.terms.steering(history):
            _check(config.steering, kit.terms, history)
            number = max((each.number for each in history.amendments), default=0) + 1
            order = view.give(Amended.signed(kit.secrets.signing_key, number, config.steering))
        if changed:
            _update_kits_at_hand(view, history, before, config)
            store_config(kit.folder, config)
        return Amendment(changed, order)


def require_amendable(federation: Path, changed: Iterable[str]) -> None:
    if fixed := [name for name in changed if not name.startswith(AMENDABLE)]:
        raise InputError(
            f"{federation} holds a federation with other settings ({', '.join(fixed)}), which cannot be "
            "amended, since its kits and its evidence rest on them. Choose another folder. To change "
            "the members, give `fedcip enrol` or `fedcip revoke`."
        )


def _check(settings: Steering, terms: Terms, history: History) -> None:
    if history.final:
        raise InputError(
            "Training is over, and none may follow a final copy. To go on from its model with other "
            "settings, make a successor: give --after with this federation's folder, and a new --out."
        )
    if settings.rounds < history.done:
        raise InputError(
            f"federation.rounds: {history.done} are done already. `fedcip finish --round` ends on an earlier "
            "one."
        )
    if ":" in (optimizer := settings.training.optimizer) and optimizer != terms.training.optimizer:
        raise InputError(
            "training.optimizer: an amendment travels through the server, so it can name no new code."
        )
    cohort = drawn_size(settings.fraction, len(history.active))
    if len(history.upload_digests) + cohort * (settings.rounds - history.done) > MAX_ADDITIONS:
        raise InputError(f"The run would sum over {MAX_ADDITIONS:,} uploads. Lower rounds or fraction.")
    cycles = terms.schedule(settings.rounds).final_cycle
    if 0 < terms.marks.bits < bits_needed(len(history.members), cycles, files=1):
        raise InputError(
            f"federation.rounds: among {cycles:,} cycles, a mark of {terms.marks.bits} bits could not be "
            "told from chance."
        )


def _update_kits_at_hand(view: View, history: History, before: Config, now: Config) -> None:
    root, terms = view.kit.folder.resolve().parent, (view.kit.folder / kits.TERMS_FILE).read_bytes()

    def is_ours(folder: Path) -> bool:
        return (folder / kits.SECRETS_FILE).exists() and (folder / kits.TERMS_FILE).read_bytes() == terms

    for member in history.members.values():
        if is_ours(folder := root / "clients" / member.client):
            held = load_settings(LocalSettings, folder / kits.LOCAL_FILE)
            old, new = settings_of(before, member), without_paths(settings_of(now, member))
            kits.write_local_settings(folder, _merged(held, new, old, without_paths(old)))
    if is_ours(folder := root / "server"):
        own, new_server = read_server_settings(folder), ServerSettings(**dict(now.server))
        kits.write_server_settings(folder, _merged(own, new_server, server_settings(before)))
    if (root / "clients").exists() or is_ours(folder):
        Paths.of(view.kit.secrets.terms, now.task).write(root)


def _merged[S: Section](held: S, now: S, *before: S) -> S:
    """What was edited in the kit itself stays."""
    return held.model_copy(
        update={
            name: value
            for name, value in now
            if any(getattr(held, name) == getattr(each, name) for each in before)
        }
    )
