"""A model file for TorchServe's `object_detector`."""

from torchvision.models import detection


class SsdLite(detection.ssd.SSD):
    def __init__(self):
        vars(self).update(vars(detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)))
