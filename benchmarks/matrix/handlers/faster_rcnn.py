"""A model file for TorchServe's `object_detector`."""

from torchvision.models import detection


class FasterRcnn(detection.FasterRCNN):
    def __init__(self):
        made = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)
        vars(self).update(vars(made))
