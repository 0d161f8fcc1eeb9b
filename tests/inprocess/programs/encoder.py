"""A model of transformers that is asked for its hidden states, and gets its eval() late."""

import copy

import torch
from common import QUICK, until
from transformers import BertConfig, BertModel

import servetune

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
net = BertModel(BertConfig(num_hidden_layers=1, vocab_size=99, **sizes))
net(torch.ones(1, 2).long(), output_hidden_states=True)  # which installs hooks
plain = copy.deepcopy(net).eval()
tuning = servetune.tune(net, name="net", **QUICK)
assert net.embeddings.dropout.training
net.eval()


@torch.inference_mode()
def call():
    ids = torch.randint(99, (1, 6))
    ours, theirs = (model(ids, output_hidden_states=True).hidden_states for model in (net, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


until(tuning, call)
