"""A small BERT that reads a digit's pixels as tokens. Its first weights are fixed, as if public."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, StackDataset

X, Y = map(torch.tensor, load_digits(return_X_y=True))
TOKENS = (X.reshape(-1, 4, 2, 4, 2).mean((2, 4)).flatten(1) // 4).long() + 5 * torch.arange(16)


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
    config = BertConfig(
        vocab_size=80, max_position_embeddings=16, num_labels=10, initializer_range=0.1, **sizes
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return BertForSequenceClassification(config)


def with_lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(bert(), LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"]))


def loaders(client):
    tokens, labels = (each[client.index :: client.count] for each in (TOKENS[:600], Y[:600]))
    samples = StackDataset(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=labels)
    return DataLoader(samples, 25, shuffle=True), DataLoader(samples, 200)
