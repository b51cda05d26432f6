"""Reverse-mode differentiation of builder graphs, and the registry of gradient rules."""

from onnx_ops.autodiff import rules as rules
from onnx_ops.autodiff.gradient import gradients
from onnx_ops.autodiff.registry import lowering, vjp
from onnx_ops.autodiff.walk import backward, wanted

__all__ = ["backward", "gradients", "lowering", "vjp", "wanted"]
