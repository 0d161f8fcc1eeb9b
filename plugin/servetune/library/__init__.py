"""The pipeline for an ONNX model that is tuned by hand."""
