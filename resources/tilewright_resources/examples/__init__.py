"""Small networks with seeded random weights, to try Tilewright on. Each module's `build()` gives an ONNX model."""
