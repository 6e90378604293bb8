"""Trains LoRA adapters on a small transformer, merges a copy and traces it: python lora.py FOLDER

The folder holds train.csv and test.csv, with a `text` column and a `label` of 0 or 1. Only the adapters
and the head are encrypted and sent. Needs `pip install peft`, and fetches the model from Hugging Face.
"""

import sys

import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, StackDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fedcip
from fedcip import text

BASE = "sentence-transformers/all-MiniLM-L6-v2"
SETTINGS = {"clients": 6, "rounds": 6, "epochs": 1, "optimizer": "adam", "learning_rate": 2e-3}


def build():
    model = AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=2)
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"]))


def loaders(client):
    tokenizer = AutoTokenizer.from_pretrained(BASE)

    def loader(name):
        texts, labels = (each[client.index :: client.count] for each in text.read(client.data_dir / name))
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        samples = StackDataset(**tokens, labels=torch.tensor([int(label) for label in labels]))
        return DataLoader(samples, batch_size=16, shuffle=True)

    return loader("train.csv"), loader("test.csv")


def merge(copy, folder):
    model = build()
    model.load_state_dict(safetensors.torch.load_file(copy))
    model.merge_and_unload().save_pretrained(folder)


if __name__ == "__main__":
    run = fedcip.simulate("runs/lora", model=build, loaders=loaders, data_dir=sys.argv[1], **SETTINGS)
    merge(run.final_copy("client-03"), "runs/lora-merged")
    print(fedcip.trace("runs/lora-merged", federation=run).summary)
