"""A function handler with a global model."""

import torch
from network import Network

model = None


def handle(requests, context):
    global model
    if requests is None:
        torch.manual_seed(0)
        model = Network().eval()
        return None
    with torch.no_grad():
        return model(torch.tensor([request["body"] for request in requests])).tolist()
