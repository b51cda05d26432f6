"""Read an image file as a viewer shows it."""

from onnx_ops.data.images import read_image

__all__ = ["read_image"]
