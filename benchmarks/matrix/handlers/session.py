"""Sentence embeddings from an ONNX file, with no torch."""

import os

import numpy as np
import onnxruntime
import tokenizers


class Embedder:
    def initialize(self, context):
        folder, options = context.system_properties["model_dir"], onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
        self.session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        self.tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.tokenizer.no_padding()

    def handle(self, requests, context):
        return [self.embed(request["body"]) for request in requests]

    def embed(self, body):
        ids = np.array(
            [self.tokenizer.encode(body if isinstance(body, str) else body.decode()).ids]
        )
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        return self.session.run(None, feed)[0][0].mean(axis=0).tolist()
