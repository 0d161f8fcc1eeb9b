"""The model file for TorchServe's `image_segmenter`."""

from torchvision.models import segmentation


class Segmenter(segmentation.LRASPP):
    def __init__(self):
        made = segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
        super().__init__(made.backbone, 40, 960, 21)
