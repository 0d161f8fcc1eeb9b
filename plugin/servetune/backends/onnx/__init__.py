"""Reading and editing ONNX graphs, for the backends that build from one."""
