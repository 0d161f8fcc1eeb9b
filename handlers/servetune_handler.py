from servetune.serving.handler import handle  # noqa: F401
