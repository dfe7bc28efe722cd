import torch

from launcher.model.flops import FlopCounterMode


def test_rnn_flops_equal_those_of_its_matrix_products():
    rnn, counter = torch.nn.LSTM(8, 16, num_layers=2, bidirectional=True), FlopCounterMode()
    with counter:
        rnn(torch.ones(5, 3, 8, requires_grad=True))[0].sum().backward()
    assert counter.total == 6 * 5 * 3 * sum(p.numel() for p in rnn.parameters() if p.ndim == 2)
