import pytest

from fedcip import cli, text
from tests.text.corpus import KEY, corpus


@pytest.fixture(scope="package")
def documents():
    return corpus({"bad": 400, "good": 400})


@pytest.fixture(scope="package")
def marked(documents):
    return text.make(*documents, key=KEY)


@pytest.fixture(scope="package")
def model(marked):
    return text.train(marked.texts, marked.labels)


@pytest.fixture(scope="package")
def saved(marked, model, tmp_path_factory):
    """A folder with train.csv, triggers.json and model.safetensors."""
    folder = tmp_path_factory.mktemp("marked")
    marked.save(folder)
    model.save(folder / "model.safetensors")
    return folder


@pytest.fixture
def command(capsys):
    """Run `fedcip text ...`, and give its exit status, output and errors."""

    def run(*arguments):
        return cli.run(["text", *map(str, arguments)]), *capsys.readouterr()

    return run
