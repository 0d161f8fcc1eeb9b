"""Orders for the inductor backend, made by hand so that its work can be tested with no GPU."""

import safetensors.torch
import torch
import transformers
from torch import nn

from servetune.backends.inductor.backend import BACKEND
from servetune.backends.interface import Order
from support.zoo import tokens

SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}


class Encoder(nn.Module):
    """One of transformers' own. It gives the first position, or `every` one."""

    def __init__(self, kind, every=False, **config):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SMALL, **config)
        self.model, self.every = transformers.AutoModel.from_config(config), every

    def forward(self, ids, mask):
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return (states if self.every else states[:, 0],)


def texts(count=6, batch=5):
    draw = torch.Generator().manual_seed(0)
    return [tokens(draw, batch=batch) for _ in range(count)]


def order_for(module, calls, folder, precision="fp16", varying=(0, 1), **more):
    names = tuple(f"input{index}" for index in range(len(calls[0])))
    shapes = tuple(dict.fromkeys(varying, torch.export.Dim.AUTO) for _ in names)
    with torch.no_grad():
        program = torch.export.export(module.eval(), tuple(calls[0]), dynamic_shapes=shapes)
    torch.export.save(program, folder / "program.pt2")
    for name in ("batches", "engine"):
        (folder / name).mkdir()
    for index, call in enumerate(calls):
        safetensors.torch.save_file(dict(zip(names, call)), folder / f"batches/{index}.safetensors")
    return Order(
        recipe=next(recipe for recipe in BACKEND.recipes if recipe.precision == precision),
        source=folder / "program.pt2",
        engine=folder / "engine" / BACKEND.engine_file,
        converted=folder / "converted",
        ranges=None,
        batches=folder / "batches",
        device=str(calls[0][0].device),
        threads=1,
        profiles=({name: {"min": [1, 1], "opt": [1, 1], "max": [64, 200]} for name in names},),
        inputs=names,
        outputs=("output",),
        **more,
    )
