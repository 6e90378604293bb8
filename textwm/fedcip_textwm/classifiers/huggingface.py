"""Any Hugging Face sequence classifier, with the `huggingface` extra."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch

from fedcip_common.errors import InputError
from fedcip_common.files import move_durably, refuse_existing
from fedcip_textwm.classifiers.training import Progress, Recipe, fit, targets_of

RECIPE = Recipe(epochs=3, learning_rate=5e-5, batch_size=16)
MAX_TOKENS = 512


class HuggingFaceClassifier:
    """A model and its tokenizer, on a GPU if there is one. Call it with texts to get their labels."""

    def __init__(self, model: Any, tokenizer: Any, max_tokens: int | None = None) -> None:
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError("it has no tokenizer. Copy the tokenizer's files into the model's folder.")
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self.tokenizer = tokenizer
        # Saved with the tokenizer, since triggers must be cut at verification where training cut them.
        positions = getattr(model.config, "max_position_embeddings", MAX_TOKENS)
        tokenizer.model_max_length = min(max_tokens or MAX_TOKENS, tokenizer.model_max_length, positions)
        if tokenizer.pad_token is None:  # Decoders such as GPT-2 come without one.
            tokenizer.pad_token = tokenizer.eos_token
        model.config.pad_token_id = tokenizer.pad_token_id

    @classmethod
    def from_base(cls, base: str, classes: Sequence[str], max_tokens: int | None = None) -> Self:
        """A pretrained model, from a folder or by its name on the Hub, with a head for `classes`."""
        if max_tokens is not None and max_tokens < 8:
            raise InputError(f"max-tokens must be at least 8, not {max_tokens}.")
        safely: dict[str, Any] = {"local_files_only": Path(base).is_dir(), "trust_remote_code": False}
        with _opening(base) as transformers:
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                base,
                id2label=dict(enumerate(classes)),
                label2id={name: index for index, name in enumerate(classes)},
                ignore_mismatched_sizes=True,
                use_safetensors=True,
                dtype=torch.float32,
                **safely,
            )
            return cls(model, transformers.AutoTokenizer.from_pretrained(base, **safely), max_tokens)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Open a suspect, which may run no code, unpickle nothing and cause no download.

        The weights are read here. Given the folder, `transformers` would follow its configuration or its
        index of shards to a pickle, even when told to use safetensors.
        """
        safely: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        with _opening(folder) as transformers:
            config = transformers.AutoConfig.from_pretrained(folder, **safely)
            if getattr(config, "quantization_config", None):
                raise ValueError("it is quantised. Verify it by URL or from Python")
            weights: dict[str, torch.Tensor] = {}
            for shard in sorted(folder.glob("model*.safetensors")):
                weights |= safetensors.torch.load_file(shard)
            if not weights:
                raise ValueError("it has no model.safetensors, and pickles are never opened")
            architecture = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
            model, report = architecture.from_pretrained(
                None,
                config=config,
                state_dict=weights,
                dtype=torch.float32,
                output_loading_info=True,
                # These override a configuration that asks for a kernel from the Hub.
                attn_implementation="eager",
                experts_implementation="eager",
            )
            if report["missing_keys"]:
                raise ValueError(f"it is not a trained classifier, and lacks {min(report['missing_keys'])}")
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safely)
            return cls(model, tokenizer, tokenizer.model_max_length)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(str(name) for _, name in sorted(self.model.config.id2label.items()))

    def __call__(self, texts: Sequence[str]) -> list[str]:
        classes, labels = self.classes, [""] * len(texts)
        # Texts of like length share a batch, which spares most of the padding.
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        for start in range(0, len(texts), RECIPE.batch_size):
            rows = by_length[start : start + RECIPE.batch_size]
            with torch.inference_mode():
                logits = self._logits([texts[row] for row in rows])
            if not logits.isfinite().all():
                raise InputError("The model's outputs are not finite, so it predicts nothing.")
            for row, best in zip(rows, logits.argmax(1), strict=True):
                labels[row] = classes[best]
        return labels

    def fit(
        self, texts: Sequence[str], labels: Sequence[Any], recipe: Recipe, progress: Progress | None = None
    ) -> None:
        def logits(rows: torch.Tensor) -> torch.Tensor:
            return self._logits([texts[row] for row in rows])

        fit(self.model, logits, targets_of(labels, self.classes), recipe, progress)

    def save(self, path: str | Path) -> None:
        """Write a folder that `transformers` opens as it does any other."""
        path = Path(path)
        refuse_existing(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
            scratch = Path(folder, path.name)
            self.model.save_pretrained(scratch)
            self.tokenizer.save_pretrained(scratch)
            move_durably(scratch, path)

    def _logits(self, texts: list[str]) -> torch.Tensor:
        device = self.model.device
        batch = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=_has_bfloat16(device)):
            logits: torch.Tensor = self.model(**batch).logits
        return logits


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has it. Emulated, it is slower than full precision."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def _opening(name: str | Path) -> Iterator[Any]:
    """Yield `transformers`, and blame any failure on the model that is being opened."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # It would ask a service to convert.
    try:
        import transformers
    except ImportError as error:
        raise InputError("Hugging Face models need `pip install 'fedcip[huggingface]'`.") from error
    try:
        yield transformers
    except Exception as error:  # Each of the libraries below `transformers` raises its own kind.
        raise InputError(f"Cannot open {name} as a Hugging Face classifier: {error}") from error
