import pytest

from tests.engines.matrix import failures


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_case_is_wrong(release, ranks):
    wrong, total = failures(release, ranks)
    assert wrong == {} and total > 250


def test_a_pipeline_with_tied_weights_and_two_replicas():
    wrong, total = failures(None, 4, only="tied")
    assert wrong == {} and total > 20


def test_the_matrix_does_catch_stock_deepspeed():
    wrong, _ = failures(None, 1, patched=False, only="fp32 zero0 clip0 ")
    assert "the state changed" in wrong["fp32 zero0 clip0 x1 plain: nan"]
