"""Networks as users save them: ONNX, safetensors, NPZ, and scikit-learn MLPs in skops or pickle files."""

from seatrial.io.networks.read import read_network

__all__ = ["read_network"]
