"""What a build asks of Ray, with no cluster."""

from types import SimpleNamespace

import pytest
import torch

from servetune.model.identity import hardware_of
from servetune.settings import Settings
from servetune.tuning.dispatch import task_options

accelerators = pytest.importorskip("ray._private.accelerators")


@pytest.mark.parametrize(
    "card",
    ["NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 3080 Ti", "NVIDIA TITAN V", "NVIDIA H100 PCIe"],
)
def test_a_gpu_build_asks_for_the_type_that_a_node_with_the_same_card_offers(card, monkeypatch):
    monkeypatch.setattr("servetune.backends.tensorrt.library.describe", lambda: "tensorrt 11.4")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    hardware = hardware_of(torch.device("cuda")).description
    job = SimpleNamespace(model="m", settings=Settings(), device="cuda:0", hardware=hardware)
    offered = accelerators.NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(card)
    assert task_options(job)["accelerator_type"] == offered
