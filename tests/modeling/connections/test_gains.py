import torch

from modeling_mhc.connections.gains import GAINS, amax_gains

A = torch.tensor([[1.0, 2], [0, 1]])
B = torch.tensor([[3.0, 0], [-1, 2]])
C = torch.tensor([[0.0, -4], [1, -1]])


def test_gains_worked_out_by_hand():
    # BA = [[3, 6], [-1, 0]], CB = [[4, -8], [4, -2]], CBA = [[4, 0], [4, 6]]
    assert dict(zip(GAINS, amax_gains([A, B, C]).tolist(), strict=True)) == {
        "single_gain_forward": [3, 3, 4],
        "single_gain_backward": [3, 2, 5],
        "composite_gain_forward": [3, 9, 10],
        "composite_gain_backward": [8, 10, 5],
    }


def test_each_token_has_its_own_gain():
    assert amax_gains([torch.stack([A, -2 * A]), torch.stack([B, B])])[:, 2].tolist() == [[3, 9], [6, 18]]


def test_a_gain_past_float32_is_still_a_number():
    assert amax_gains([2.0**10 * torch.eye(2)] * 20)[2, -1] == 2.0**200
