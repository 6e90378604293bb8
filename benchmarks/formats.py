"""One final copy in each form in which it may leak, through each interface: python -m benchmarks.formats

Forms whose tools are not installed, or cannot write a model, are listed as not tried.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.federations import parser
from harness import browser
from harness.federations import trained
from harness.formats import WRITERS
from harness.leaks import served
from harness.service import in_thread, ok

LEAKER = "client-02"


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.LSTM(8, 64, 2, batch_first=True, bidirectional=True), nn.Linear(128, 10)

    def forward(self, images):
        return self.head(self.memory(images[:, 0])[0].mean(1))


class Language(nn.Module):
    """A small Llama over the bytes of Python's own documentation."""

    heads = 4

    def __init__(self, adapted=True):
        from peft import LoraConfig, inject_adapter_in_model
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 128}
        self.inner = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, use_cache=False))
        if adapted:
            inject_adapter_in_model(LoraConfig(r=8, target_modules=["q_proj", "v_proj"]), self.inner)

    def forward(self, ids):
        return self.inner(ids).logits[:, -1]

    def merged(self):
        for module in self.modules():
            if hasattr(module, "lora_A"):
                module.merge()
        state = {name.replace("base_layer.", ""): each for name, each in self.state_dict().items()}
        (plain := Language(False)).load_state_dict(state, strict=False)
        return plain.eval()


def passages(client):
    from pydoc_data.topics import topics

    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    rows = text.unfold(0, 17, 100)[client.index :: client.count]
    return DataLoader(TensorDataset(rows[:, :-1], rows[:, -1]), 32, shuffle=True), None


IMAGE = torch.zeros(1, 1, 8, 8)
MODELS = {
    "cnn": ({"model": "cnn-bn"}, IMAGE),
    "lstm": ({"model": "benchmarks.formats:Lstm"}, IMAGE),
    "lora": (
        {"model": "benchmarks.formats:Language", "loaders": "benchmarks.formats:passages"},
        torch.ones(1, 16, dtype=torch.long),
    ),
}


def by_command(folder, leak):
    command = [sys.executable, "-m", "fedcip", "trace", leak, "--federation", folder, "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    return json.loads(result.stdout) if result.stdout else {"verdict": result.stderr.strip()}


def files_of(leak):
    return [leak, *leak.parent.glob(f"{leak.name}.data")]


def by_api(tracer, leak):
    if leak.is_file():
        return ok(tracer.upload("/api/audits", *files_of(leak)))["accused"]
    files = [(str(each.relative_to(leak.parent)), each.read_bytes()) for each in leak.rglob("*.*")]
    return ok(tracer.upload("/api/audits", *files, field="shards"))["accused"]


def by_page(page, tracer, leak):
    browser.open_case(page, tracer, leak.name)
    browser.add(page, leak if leak.is_dir() else files_of(leak))
    return page.inner_text("#verdict h2")


def each_form(model, example, forms, root):
    for form in forms:
        (place := root / form).mkdir()
        try:
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                leak = WRITERS[form](model, example, place)
        except Exception as error:
            print(f"  {form:<20} not tried: {str(error).strip().splitlines()[0]:.80}")
        else:
            yield form, leak


def main():
    options = parser(__doc__)
    options.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    options.add_argument("--forms", nargs="*", choices=WRITERS, default=list(WRITERS))
    arguments = options.parse_args()
    for name in arguments.models:
        task, example = MODELS[name]
        if not (folder := arguments.runs / f"formats-{name}").exists():
            federation = {"clients": 4, "fraction": 1, "rounds": arguments.most_rounds or 10}
            trained(
                folder,
                task=task,
                federation=federation,
                training={"optimizer": "adam", "learning-rate": 0.003},
            )
        print(name, flush=True)
        model = served(folder, LEAKER)
        with (
            tempfile.TemporaryDirectory() as root,
            in_thread(folder, Path(root, "store")) as tracer,
            sync_playwright() as playwright,
        ):
            page = browser.launch(playwright).new_page()
            for form, leak in each_form(
                getattr(model, "merged", model.eval)(), example, arguments.forms, Path(root)
            ):
                began, report = time.time(), by_command(folder, leak)
                line = f"  {form:<20} {time.time() - began:4.1f} s  {report['verdict']}"
                if report.get("accused") == [LEAKER]:
                    agree = (
                        by_api(tracer, leak) == [LEAKER]
                        and by_page(page, tracer, leak) == f"{LEAKER} is named"
                    )
                    line += f", score {report['leaks'][0]['final_scores'][LEAKER]:.0f}"
                    line += ", and by the API and the page" if agree else ", BUT NOT by the API or the page"
                print(line, flush=True)


if __name__ == "__main__":
    main()
