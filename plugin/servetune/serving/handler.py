"""The import path that wrapped archives hold."""

from servetune.hosts.torchserve.handler import handle

__all__ = ["handle"]
