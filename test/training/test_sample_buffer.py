import torch

from endo_nav.training.sample_buffer import SampleBuffer


def test_the_newest_examples_replace_the_oldest():
    torch.manual_seed(0)
    buffer = SampleBuffer(5, torch.device("cpu"))
    batches = [{"index": indices, "negated": -indices} for indices in torch.arange(9).split(3)]
    buffer.add_batches(batches[:1])
    assert set(buffer.sample_batch(100)["index"].tolist()) == {0, 1, 2}
    buffer.add_batches(batches[1:])
    batch = buffer.sample_batch(100)
    assert len(buffer) == 5
    assert set(batch["index"].tolist()) == {4, 5, 6, 7, 8}
    assert torch.equal(batch["negated"], -batch["index"])
