"""A text classifier in FastAPI that tunes itself. In this folder, run either of:

    uvicorn fastapi_app:app
    gunicorn fastapi_app:app --preload --workers 4 --worker-class uvicorn.workers.UvicornWorker

    curl localhost:8000/predict -H 'Content-Type: application/json' -d '{"text": "A fine film."}'
    servetune status sentiment

MODEL is a Hugging Face name or a folder. SETTINGS is JSON, such as {"min_samples": 100}.
"""

import json
import os

import torch
from fastapi import Body, FastAPI
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import servetune

MODEL = os.environ.get("MODEL", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
SETTINGS = json.loads(os.environ.get("SETTINGS", "{}"))

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer("", truncation=True)  # The first call configures it, which two threads must not do.
model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
servetune.tune(model, name="sentiment", **SETTINGS)

app = FastAPI()


@app.post("/predict")
def predict(text: str = Body(embed=True)) -> dict[str, float]:
    with torch.inference_mode():
        scores = model(**tokenizer(text, truncation=True, return_tensors="pt")).logits.softmax(-1)
    return {model.config.id2label[i]: score for i, score in enumerate(scores[0].tolist())}
