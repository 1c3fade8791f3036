import numpy as np
import torch

from endo_nav.training.anatomies import make_procedural_volume
from endo_nav.training.depth import make_training_config


def test_both_simulators_yield_the_same_fields():
    torch.manual_seed(0)
    layouts = []
    for ct_volumes in ([], [make_procedural_volume(0)]):
        config = make_training_config(torch.device("cpu"), ct_volumes, batch_size=3)
        # With ct_volumes, this seed selects the batched renderer.
        batch = next(iter(config.generate_examples(np.random.default_rng(0))))
        assert 2 < batch["depth_mm"][batch["mask"]].median() < 50
        layouts.append({name: (values.shape[1:], values.dtype) for name, values in batch.items()})
    assert layouts[0] == layouts[1]
