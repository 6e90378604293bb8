"""An owner's project with a model of its own, whose members have a table each."""

import tomli_w
from sklearn.datasets import load_wine

MEMBERS = ["north", "south", "east"]
MODEL = """
from torch import nn

from nets.layers import activation


def build(classes):
    hidden = nn.Linear(13, 256), activation(), nn.Linear(256, 256), activation()
    return nn.Sequential(*hidden, nn.Linear(256, classes))
"""
LAYERS = "from torch.nn import ReLU as activation\n"


def write_project(folder, **deployment):
    """Returns its settings file."""
    for name in ("nets", "data"):
        (folder / name).mkdir(parents=True)
    (folder / "nets" / "model.py").write_text(MODEL)
    (folder / "nets" / "layers.py").write_text(LAYERS)
    table = load_wine(as_frame=True).frame
    for index, name in enumerate(MEMBERS):
        table[index :: len(MEMBERS)].to_csv(folder / "data" / f"{name}.csv", index=False)
    settings = {
        "task": {"model": "nets.model:build", "dataset": "data/{client}.csv"},
        "federation": {"clients": MEMBERS, "fraction": 1.0, "rounds": 2},
        "training": {"device": "cpu"},
        "deployment": {"code": ["nets"]} | deployment,
    }
    (folder / "federation.toml").write_text(tomli_w.dumps(settings))
    return folder / "federation.toml"
