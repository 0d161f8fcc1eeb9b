"""A text classifier in LitServe that tunes itself. In this folder:

    python litserve_app.py

    curl localhost:8000/predict -H 'Content-Type: application/json' -d '{"text": "A fine film."}'
    servetune status sentiment

MODEL is a Hugging Face name or a folder. SETTINGS is JSON, such as {"min_samples": 100}.
"""

import json
import os

import litserve
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import servetune

MODEL = os.environ.get("MODEL", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
SETTINGS = json.loads(os.environ.get("SETTINGS", "{}"))


class Classifier(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL).to(device).eval()
        servetune.tune(self.model, name="sentiment", **SETTINGS)

    def predict(self, request: dict[str, str]) -> dict[str, float]:
        inputs = self.tokenizer(request["text"], truncation=True, return_tensors="pt")
        with torch.inference_mode():
            scores = self.model(**inputs.to(self.model.device)).logits.softmax(-1)
        return {self.model.config.id2label[i]: score for i, score in enumerate(scores[0].tolist())}


if __name__ == "__main__":
    server = litserve.LitServer(Classifier())
    server.run(host="127.0.0.1", port=os.environ.get("PORT", 8000), generate_client_file=False)
