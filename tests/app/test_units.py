import pytest

from tilewright_app.units import brief_label


@pytest.mark.parametrize(
    ("label", "brief"),
    [
        ("Conv+Add+Relu", "Conv+Add+Relu"),
        ("Reshape+Transpose+MatMul+Softmax", "MatMul+Softmax"),
        ("MatMul+Add+ReduceMean+Sub+Pow+Sqrt", "MatMul+Add+ReduceMean+…"),
        ("RESHAPE+TRANSPOSE", "RESHAPE+TRANSPOSE"),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
    ],
)
def test_a_brief_label_leads_with_the_work(label, brief):
    assert brief_label(label) == brief
