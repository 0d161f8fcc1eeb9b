"""The entry point that a wrapped archive's manifest names: the toolkit, with a tuner behind it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from servetune.hosts.sagemaker.toolkit import start_toolkit
from servetune.hosts.torchserve.handler import TunedHandler, entry_point
from servetune.hosts.torchserve.user_handler import UserHandler
from servetune.model.discovery import end_training
from servetune.serving.tuner import Tuner


class TunedToolkit(TunedHandler):
    def _load(self, context: Any) -> tuple[UserHandler, Tuner]:
        """Many a `model_fn` leaves `eval()` to `predict_fn`, as the toolkit's defaults do.

        So the tuner takes eval mode for the model's own, and the model then gets its flags back:
        no engine answers until the user's code has cleared them.
        """
        handler, host = start_toolkit(context)
        training = []
        with suppress(Exception):  # The tuner meets the same fault, and reports it.
            training = end_training(list(host.roots))
        tuner = Tuner(host)
        for layer in training:
            layer.training = True
        return handler, tuner


handle = entry_point(TunedToolkit)
