"""TFLite models as graphs. Integer results are those of TFLite Micro, and of LiteRT where it has no kernel."""
