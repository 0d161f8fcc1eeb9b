"""Hugging Face models: the pretrained one, a small seeded one like it, and their traffic."""

from __future__ import annotations

import json
import shutil
import string
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from huggingface_hub import snapshot_download

from benchmarks.matrix.material import Material

PICTURES = 1000 if torch.cuda.is_available() else 150
"""For a detector. On the CPU it gets FP32, which a few rows prove."""

_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
_WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
_ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "initializer_range": 0.2,
}
_TEXT = _ENCODER | {"vocab_size": len(_WORDS), "max_position_embeddings": 64}
_VISION = _ENCODER | {"image_size": 32, "patch_size": 8}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
_SEQ2SEQ = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
_ENDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def _single(material: Material, count: int) -> list[Any]:
    return [{"texts": [text]} for text in material.sentences(count)]


def _to_translate(material: Material, count: int) -> list[Any]:
    return [{"texts": [f"translate English to German: {t}"]} for t in material.sentences(count)]


def _pairs(material: Material, count: int) -> list[Any]:
    texts = material.sentences(count + 1)
    return [
        {"texts": [f"{' '.join(t.split()[:5])}?", t if i % 2 else texts[i + 1]]}
        for i, t in enumerate(texts[:-1])
    ]


def _pictures(material: Material, count: int) -> list[Any]:
    return material.pictures(count, 32 if material.small else 224)


def _varied_pictures(material: Material, count: int) -> list[Any]:
    return material.pictures(count, 40 if material.small else 192, varied=True)


def _sounds(material: Material, count: int) -> list[Any]:
    return material.sounds(count, 0.1 if material.small else 2)


def _sentences_spoken(material: Material, count: int) -> list[Any]:
    return material.sounds(count, 0.1 if material.small else 8)


@dataclass(frozen=True)
class Architecture:
    task: str
    pretrained: str
    small: Callable[[], Any]
    traffic: Callable[[Material, int], list[Any]]
    requests: int
    """For the pretrained model. A classifier needs the most before INT8 is decided."""
    settings: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path, small: bool) -> Path:
        if not small:
            files = ["*.json", "*.txt", "model.safetensors"]
            source = snapshot_download(self.pretrained, allow_patterns=files)
            config = Path(shutil.copytree(source, folder), "config.json")
            config.write_text(config.read_text().replace('"bfloat16"', '"float32"'))
            return folder
        torch.manual_seed(0)
        self.small().save_pretrained(folder)
        (folder / "vocab.txt").write_text("\n".join(_WORDS) + "\n")
        tokenizer = {"tokenizer_class": "BertTokenizer", "model_max_length": 64}
        if self.task in ("generation", "translation"):
            tokenizer["model_input_names"] = ["input_ids", "attention_mask"]
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
        if self.task == "transcription":
            hf.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
        return folder


def _distilbert() -> hf.DistilBertConfig:
    return hf.DistilBertConfig(hidden_dim=64, **_TEXT)


def _detr() -> Any:
    backbone = hf.ResNetConfig(**_RESNET, out_features=["stage2"])
    config = hf.DetrConfig(backbone_config=backbone, num_queries=5, init_std=0.2, **_SEQ2SEQ)
    return hf.DetrForObjectDetection(config)


def _wav2vec2() -> Any:
    features = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 8)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**_ENCODER, **features, **positions))


def _whisper() -> Any:
    config = hf.WhisperConfig(
        vocab_size=len(_WORDS),
        max_source_positions=50,
        decoder_start_token_id=2,
        begin_suppress_tokens=None,
        init_std=0.2,
        **_SEQ2SEQ,
        **_ENDS,
    )
    return hf.WhisperForConditionalGeneration(config)


ARCHITECTURES = {
    "distilbert": Architecture(
        "classification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        lambda: hf.DistilBertForSequenceClassification(_distilbert()),
        _single,
        1500,
    ),
    "bert-ner": Architecture(
        "tagging",
        "dslim/bert-base-NER",
        lambda: hf.BertForTokenClassification(hf.BertConfig(num_labels=5, **_TEXT)),
        _single,
        400,
    ),
    "answering": Architecture(
        "answering",
        "distilbert/distilbert-base-cased-distilled-squad",
        lambda: hf.DistilBertForQuestionAnswering(_distilbert()),
        _pairs,
        400,
    ),
    "minilm": Architecture(
        "sentences",
        "sentence-transformers/all-MiniLM-L6-v2",
        lambda: hf.BertModel(hf.BertConfig(**_TEXT)),
        _single,
        400,
    ),
    "cross-encoder": Architecture(
        "classification",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        lambda: hf.BertForSequenceClassification(hf.BertConfig(num_labels=1, **_TEXT)),
        _pairs,
        400,
    ),
    "resnet": Architecture(
        "image",
        "microsoft/resnet-50",
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=4, **_RESNET)),
        _pictures,
        150,
    ),
    "vit": Architecture(
        "image",
        "google/vit-base-patch16-224",
        lambda: hf.ViTForImageClassification(hf.ViTConfig(num_labels=4, **_VISION)),
        _pictures,
        100,
    ),
    "dinov2": Architecture(
        "features",
        "facebook/dinov2-small",
        lambda: hf.Dinov2Model(hf.Dinov2Config(**_VISION)),
        _pictures,
        100,
    ),
    "detr": Architecture("detection", "facebook/detr-resnet-50", _detr, _varied_pictures, PICTURES),
    "wav2vec2": Architecture("speech", "facebook/wav2vec2-base-960h", _wav2vec2, _sounds, 100),
    "whisper": Architecture(
        "transcription",
        "openai/whisper-tiny",
        _whisper,
        _sounds,
        60,
        {"modules": "model.model.encoder"},
    ),
}
GPT2 = Architecture(
    "generation",
    "distilbert/distilgpt2",
    lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            vocab_size=len(_WORDS),
            n_embd=32,
            n_layer=1,
            n_head=2,
            tie_word_embeddings=False,  # or it repeats the prompt's last token, which ends a text
            **_ENDS,
        )
    ),
    _single,
    400,
)
LLAMA = replace(
    GPT2,
    pretrained="HuggingFaceTB/SmolLM2-135M-Instruct",
    small=lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_TEXT, **_ENDS)),
)
WHISPER = replace(ARCHITECTURES["whisper"], traffic=_sentences_spoken, requests=150, settings={})
T5 = Architecture(
    "translation",
    "google-t5/t5-small",
    lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=len(_WORDS), d_model=32, d_ff=64, num_layers=1, decoder_start_token_id=0
        )
    ),
    _to_translate,
    400,
)
