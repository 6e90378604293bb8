"""The app of task.py under encryption: python federate.py FOLDER, to which Fashion-MNIST is downloaded."""

import sys

from task import Net, load_data, test

import fedcip

TRAINING = {"epochs": 1, "learning_rate": 0.03, "lr_schedule": "cosine", "proximal_mu": 0.01}
EVALUATION = {"evaluate": test, "metrics": ["loss", "accuracy"], "monitor": "loss", "patience": 3}
SETTINGS = {"model": Net, "clients": 5, "fraction": 1.0, "rounds": 20, **TRAINING, **EVALUATION}


def loaders(client):
    return load_data(client.index, client.count, client.data_dir)


if __name__ == "__main__":
    run = fedcip.simulate("runs/flower-app", loaders=loaders, data_dir=sys.argv[1], **SETTINGS)
    run.write_page("runs/flower-app.html")
