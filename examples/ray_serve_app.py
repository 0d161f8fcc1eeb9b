"""A text classifier in Ray Serve that tunes itself. In this folder:

    python ray_serve_app.py

    curl localhost:8000/predict -H 'Content-Type: application/json' -d '{"text": "A fine film."}'
    servetune status sentiment

MODEL is a Hugging Face name or a folder. SETTINGS is JSON, such as {"min_samples": 100}.
On several nodes, give the replicas one store: {"store": "s3://BUCKET/PREFIX"}.
"""

import json
import os

import torch
from ray import serve
from starlette.requests import Request
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import servetune

MODEL = os.environ.get("MODEL", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
SETTINGS = json.loads(os.environ.get("SETTINGS", "{}"))


@serve.deployment
class Classifier:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
        servetune.tune(self.model, name="sentiment", **SETTINGS)

    async def __call__(self, request: Request) -> dict[str, float]:
        text = (await request.json())["text"]
        inputs = self.tokenizer(text, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            scores = self.model(**inputs).logits.softmax(-1)
        return {self.model.config.id2label[i]: score for i, score in enumerate(scores[0].tolist())}


app = Classifier.bind()

if __name__ == "__main__":
    serve.start(http_options={"host": "127.0.0.1", "port": int(os.environ.get("PORT", 8000))})
    serve.run(app, route_prefix="/predict", blocking=True)
