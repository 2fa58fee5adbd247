"""The inputs are declared as the usual exporters declare them."""

import pytest

from tilewright.importers.usual_shapes import usual_shapes

B, S = "batch_size", "sequence_length"
CASES = {
    "BERT": {"input_ids": ((B, S), (1, 128)), "attention_mask": ((B, S), (1, 128)), "types": ((B, S), (1, 128))},
    "BERT from TensorFlow": {"ids": (("unk__1", "unk__2"), (1, 128)), "mask": (("unk__3", "unk__4"), (1, 128))},
    "Optimum's decoder": {
        "input_ids": ((B, S), (1, 1)),
        "attention_mask": ((B, "past_sequence_length + 1"), (1, 128)),
        "position_ids": ((B, S), (1, 1)),
        "past_key_values.0.key": ((B, 3, "past_sequence_length", 64), (1, 3, 127, 64)),
    },
    "ONNX Runtime's GPT-2": {
        "input_ids": ((B, "seq_len"), (1, 1)),
        "attention_mask": ((B, "total_seq_len"), (1, 128)),
        "past_0": ((2, B, 12, "past_seq_len", 64), (2, 1, 12, 127, 64)),
    },
    "a nameless decoder": {
        "input_ids": (("?", "?"), (1, 1)),
        "attention_mask": (("?", "?"), (1, 128)),
        "past_0": ((2, "?", 12, "?", 64), (2, 1, 12, 127, 64)),
    },
    "torch.export's decoder": {
        "input_ids": (("s0", "s1"), (1, 1)),
        "attention_mask": (("s0", "s1 + s2"), (1, 128)),
        "cache_position": (("s1",), (1,)),
        "past_key_values_0": (("s0", 2, "s2", 8), (1, 2, 127, 8)),
    },
    "T5's decoder": {
        "encoder_attention_mask": ((B, "encoder_sequence_length"), (1, 128)),
        "input_ids": ((B, "decoder_sequence_length"), (1, 1)),
        "past_key_values.0.decoder.key": ((B, 8, "past_decoder_sequence_length", 64), (1, 8, 127, 64)),
        "past_key_values.0.encoder.key": ((B, 8, "encoder_sequence_length_out", 64), (1, 8, 128, 64)),
    },
    "a batch that is not first": {"input": (("batch", "sequence"), (1, 128)), "state": ((2, "batch", 8), (2, 1, 8))},
    "time first": {"x": (("seq", "batch", 8), (128, 1, 8)), "h0": ((2, "?", 16), (2, 1, 16))},
    "named picture": {"pixel_values": ((B, "num_channels", "height", "width"), (1, 3, 224, 224))},
    "nameless pictures": {"a": (("?", "?", "?", "?"), (1, 3, 224, 224)), "b": (("?", "?", "?", 3), (1, 224, 224, 3))},
    "a picture and its size": {"image": (("N", 3, "?", "?"), (1, 3, 224, 224)), "sizes": (("N", 2), (1, 2))},
    "a formula": {"x": ((1, 3, "h", "w"), (1, 3, 224, 224)), "half": ((1, 8, "h//2", "2*w + 1"), (1, 8, 112, 449))},
    "a waveform": {"input_values": ((B, S), (1, 16000)), "attention_mask": ((B, S), (1, 16000))},
    "a stream": {"input": ((B, S), (1, 512)), "sr": ((), ())},
    "a lone vector": {"x": (("?",), (128,))},
}


@pytest.mark.parametrize("case", CASES)
def test_proposed_sizes_agree(case):
    inputs = CASES[case]
    proposed = usual_shapes({name: declared for name, (declared, _) in inputs.items()}, {})
    assert proposed == {name: shape for name, (_, shape) in inputs.items()}


def test_they_follow_the_sizes_that_are_given():
    declared = {name: dimensions for name, (dimensions, _) in CASES["ONNX Runtime's GPT-2"].items()}
    assert usual_shapes(declared, {"input_ids": (2, 5), "attention_mask": (4, 20)}) == {
        "input_ids": (4, 5),
        "attention_mask": (4, 20),
        "past_0": (2, 4, 12, 15, 64),
    }
