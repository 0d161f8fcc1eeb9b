"""One handler for Hugging Face models of many kinds. `handler.task` in the config names one."""

import io

import numpy as np
import torch
import transformers
from PIL import Image

_CLASSES = {
    "classification": "AutoModelForSequenceClassification",
    "tagging": "AutoModelForTokenClassification",
    "answering": "AutoModelForQuestionAnswering",
    "generation": "AutoModelForCausalLM",
    "translation": "AutoModelForSeq2SeqLM",
    "image": "AutoModelForImageClassification",
    "features": "AutoModel",
    "detection": "AutoModelForObjectDetection",
    "speech": "AutoModelForCTC",
    "transcription": "AutoModelForSpeechSeq2Seq",
}
_NEW_TOKENS = {"generation": 20, "translation": 48, "transcription": 24}


class Tasks:
    def initialize(self, context):
        folder = context.system_properties["model_dir"]
        gpu_id = context.system_properties.get("gpu_id")
        device = "cpu" if gpu_id is None else f"cuda:{gpu_id}"
        config = context.model_yaml_config["handler"]
        self.pending = config["task"], folder, device
        if not config.get("lazy"):
            self.load(*self.pending)

    def load(self, task, folder, device):
        self.task, self.device, self.pending = task, device, None
        torch.manual_seed(0)
        if task == "pipeline":
            self.pipe = transformers.pipeline("text-classification", folder, device=device)
        elif task == "sentences":
            import sentence_transformers

            self.encoder = sentence_transformers.SentenceTransformer(folder, device=device)
        else:
            kind = getattr(transformers, _CLASSES[task])
            self.model = kind.from_pretrained(folder).to(device).eval()
        if task in ("classification", "tagging", "answering", "generation", "translation"):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if task == "transcription":
            self.extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        return self

    def handle(self, requests, context):
        if self.pending:
            self.load(*self.pending)
        return [self.answer(request["body"]) for request in requests]

    @torch.inference_mode()
    def answer(self, body):
        if self.task == "pipeline":
            return [{found["label"]: found["score"]} for found in self.pipe(body["texts"])]
        if self.task == "sentences":
            return self.encoder.encode(body["texts"]).tolist()
        inputs = {name: tensor.to(self.device) for name, tensor in self.read(body).items()}
        if tokens := _NEW_TOKENS.get(self.task):
            if getattr(self.model.generation_config, "is_multilingual", False):
                inputs["language"] = "en"
            return self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False).tolist()
        found = self.model(**inputs)
        if self.task == "features":
            return found.pooler_output.tolist()
        if self.task == "answering":
            return torch.cat([found.start_logits, found.end_logits]).tolist()
        return (found.pred_boxes if self.task == "detection" else found.logits).tolist()

    def read(self, body):
        if isinstance(body, dict) and "ids" in body:
            ids = torch.tensor(body["ids"], dtype=torch.int64).reshape(body["shape"])
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if isinstance(body, dict):
            return self.tokenizer(*body["texts"], return_tensors="pt", truncation=True)
        if self.task in ("speech", "transcription"):
            wave = np.frombuffer(body, np.int16).astype(np.float32) / 2**15
            if self.task == "transcription":
                return self.extractor(wave, sampling_rate=16000, return_tensors="pt")
            return {"input_values": torch.from_numpy((wave - wave.mean()) / wave.std())[None]}
        pixels = torch.from_numpy(np.array(Image.open(io.BytesIO(body)).convert("RGB"))) / 255
        return {"pixel_values": ((pixels - 0.45) / 0.225).permute(2, 0, 1)[None]}
