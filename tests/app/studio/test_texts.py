"""Names and listings as the views write them."""

import pytest

from tilewright_app.studio.names import brief_name, place_name, with_brief_names
from tilewright_app.studio.panels.code import in_columns

FUSED = "model/activation_2/Relu;model/conv2d_2/BiasAdd;model/conv2d_2/Conv2D1"


@pytest.mark.parametrize(
    ("name", "brief", "place"),
    [
        ("conv_3", "conv_3", "conv_3"),
        ("/Sub", "Sub", "Sub"),
        ("/", "/", "/"),
        ("/encoder/layer.0/attention/self/query/MatMul", "self/query/MatMul", "attention/self/query"),
        (f"{FUSED} (patch 2)", "model/activation_2/Relu (patch 2)", "model/activation_2 (patch 2)"),
        (f"{FUSED}:scratch", "model/activation_2/Relu:scratch", "model/activation_2/Relu:scratch"),
    ],
)
def test_a_long_name_keeps_what_tells_it_apart(name, brief, place):
    assert (brief_name(name), place_name(name)) == (brief, place)


def test_a_long_list_of_names_is_counted():
    text = f"It's in 'sram'. It is reused by '{FUSED}', 'b', 'c', 'd', 'e'."
    assert with_brief_names(text) == "It's in 'sram'. It is reused by 'model/activation_2/Relu', 'b' and 3 more."


def test_operands_and_comments_line_up_and_nothing_is_lost():
    lines = ["\tvfmadd231ps\t%zmm1, %zmm2, %zmm3 # sum", "\tadds\tr0, #4      @ step", "\t@%p1 bra \t$L1; // back"]
    shown = [in_columns(line) for line in lines]
    assert [line.split() for line in shown] == [line.split() for line in lines]
    assert len({line.index(operand) for line, operand in zip(shown, ("%zmm1", "r0", "$L1"), strict=True)}) == 1
    assert len({line.rindex(" ") - len(line.split()[-2]) for line in shown}) == 1
