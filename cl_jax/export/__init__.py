"""This package writes a model as one ONNX file.

The translator from JAX to ONNX is our own, because jax2onnx cannot be installed beside Orbax 0.12.
"""
