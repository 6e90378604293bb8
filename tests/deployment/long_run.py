"""A deployed run that lasts until it is told to finish, and what must hold of it at any time."""

from harness.deployment import as_owner, history, stage_for, verdict

NEWCOMER = 'St Mary\'s "$HOME" <lab>'


def long_stage(root):
    settings = {
        "federation": {
            "clients": 4,
            "fraction": 1.0,
            "rounds": 1000,
            "cycle-rounds": 2,
            "round-timeout": 60,
        },
        "training": {"epochs": 1, "batch-size": 32},
        "simulation": {"keep-received": True},
        "deployment": {"offline-after": 20},
    }
    return stage_for(root, **settings)


def members(stage):
    """The name of each client service's member."""
    return {service: NEWCOMER if service == "client-new" else service for service in stage.clients}


def await_full_round(stage):
    """A new round to which every member contributes. By then, the ledger must cover all that was sent."""
    done = len(history(stage).rounds)

    def has_come():
        now = history(stage)
        return any(set(each.uploads) == set(now.active) for each in now.rounds[done:])

    stage.wait_for("a round with every member", has_come)
    check_ledger(stage)


def check_ledger(stage):
    seen = {
        name: (
            {int(path.stem[6:]) for path in stage.volume(service).glob("received/round-*.safetensors")},
            stage.log(service).count(" Training.\n"),
        )
        for service, name in members(stage).items()
    }
    now = history(stage)
    assert [each.round for each in now.rounds if each.checkpoint] == list(range(1, now.done + 1))
    assert [each.parent for each in now.checkpoints[1:]] == list(range(len(now.checkpoints) - 1))
    for name, (rounds, messages) in seen.items():
        recorded = [each.round for each in now.deliveries if each.client == name]
        assert rounds <= set(recorded) and messages <= len(recorded)


def finish(stage, restored=False):
    """The run completes, and each final copy names its member."""
    as_owner(stage, "finish")
    stage.wait_for("the ledger to close", lambda: history(stage).closing)
    if not restored:
        check_ledger(stage)
    assert history(stage).closing.unconfirmed == {}
    for service, name in members(stage).items():
        copy = stage.volume(service) / "model.safetensors"
        if name in history(stage).revoked:
            assert not copy.exists()
        else:
            assert stage.wait_for_exit(service, "server") == [0, 0]
            found = verdict(stage, copy)
            assert (found["verdict"], found["accused"]) == ("named", [name])
