"""The demo's model: fetched, and archived with a ready-made handler."""

from __future__ import annotations

import importlib.util
import tempfile
from pathlib import Path

from servetune.errors import ServeTuneError, one_line
from servetune.hosts.torchserve.archives import make_archive, ready_made_handler

_GENERATORS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
_REMEDY = "Give --model a text classifier or text encoder: a Hugging Face name or a saved folder."


def archive_model(model: str, archive: Path) -> dict[int, str]:
    """Returns the class names, none for an encoder."""
    for package in ("transformers", "model_archiver"):
        if importlib.util.find_spec(package) is None:
            raise ServeTuneError(
                f"The demo needs {package}, which is not installed. "
                'In the checkout, run: pip install ".[demo]"'
            )
    with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
        labels = _save(model, Path(folder))
        handler = ready_made_handler("text_classification" if labels else "text_embeddings")
        config = {"batchSize": 1, "startupTimeout": 600}
        make_archive(archive, "demo", handler, [Path(folder)], config)
    return labels


def _save(model: str, folder: Path) -> dict[int, str]:
    import transformers
    from transformers import AutoModel, AutoModelForSequenceClassification

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if model.startswith(("/", ".", "~")):
        model = str(Path(model).expanduser())
        if not Path(model).is_dir():
            raise ServeTuneError(f"{model} is not a folder. {_REMEDY}")
    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        architecture = (config.architectures or ["model"])[0]
        if architecture.endswith(_GENERATORS) or not hasattr(config, "vocab_size"):
            raise ServeTuneError(f"{model} is a {architecture}. {_REMEDY}")
        classifier = architecture.endswith("ForSequenceClassification")
        loader = AutoModelForSequenceClassification if classifier else AutoModel
        loaded = loader.from_pretrained(model, trust_remote_code=False)
        if loaded.main_input_name != "input_ids":
            raise ServeTuneError(f"{model} is a {architecture}. {_REMEDY}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ServeTuneError(f"{model} has no tokenizer files. Save the tokenizer there too.")
    except (OSError, ValueError) as error:
        raise ServeTuneError(
            f"{model} could not be loaded ({one_line(error)}). {_REMEDY}"
        ) from None
    loaded.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return dict(config.id2label) if classifier else {}
