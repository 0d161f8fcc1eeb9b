"""Small seeded models that generate, and prompts for them."""

from types import SimpleNamespace

import torch
import transformers as hf

TOKENS = {"max_new_tokens": 8, "min_new_tokens": 8}
ENDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64, "vocab_size": 100}
    config = hf.GPT2Config(initializer_range=0.3, **sizes, **ENDS)
    return SimpleNamespace(model=hf.GPT2LMHeadModel(config).eval())


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(vocab_size=100, decoder_start_token_id=0, **sizes, **ENDS)
    return SimpleNamespace(model=hf.T5ForConditionalGeneration(config).eval())


def bart():
    """Its positions go by the length of its cache."""
    torch.manual_seed(0)
    sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sides.items()}
    config = hf.BartConfig(vocab_size=100, d_model=32, init_std=0.3, **sizes, **ENDS)
    return SimpleNamespace(model=hf.BartForConditionalGeneration(config).eval())


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(vocab_size=100, initializer_range=0.3, **sizes, **heads, **ENDS)
    return SimpleNamespace(model=hf.LlamaForCausalLM(config).eval())


def prompt(worker, rows=1):
    length = int(torch.randint(4, 12, (), generator=worker.draw))
    ids = torch.randint(3, 100, (rows, length), generator=worker.draw)
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    return {"input_ids": ids.to(worker.device), "attention_mask": mask.to(worker.device)}


def send(worker, count=130):
    for index in range(count):
        worker.holder.model.generate(**prompt(worker, 1 + index % 2), **TOKENS)
        if index % 10 == 0:
            worker.step()
