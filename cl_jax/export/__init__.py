"""Writing a `Predictor` as one ONNX file. `writing.export_onnx` is the way in.

The translator from JAX to ONNX is our own, because jax2onnx cannot be installed beside Orbax 0.12.
"""
