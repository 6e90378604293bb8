"""The text watermark: show from predictions alone that a classifier learned from your documents.

marked = text.make(*text.read("reviews.csv"))
marked.save("marked")                            # train.csv, and the secret triggers.json
model = text.train(marked.texts, marked.labels)  # or any model, with any tool
finding = text.verify(marked.triggers, model)    # or any callable from texts to labels
"""

from fedcip_common.errors import InputError
from fedcip_textwm.classifiers.models import load_model, train
from fedcip_textwm.classifiers.remote import RemoteClassifier
from fedcip_textwm.documents import Documents
from fedcip_textwm.marking import Marked, make
from fedcip_textwm.reading import read
from fedcip_textwm.triggers import Triggers
from fedcip_textwm.verdict import Finding
from fedcip_textwm.verification import verify

TextInputError = InputError

__all__ = [
    "Documents",
    "Finding",
    "Marked",
    "RemoteClassifier",
    "TextInputError",
    "Triggers",
    "load_model",
    "make",
    "read",
    "train",
    "verify",
]
