from itertools import combinations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from endo_nav.visualization.labels import Label, LabelLayout


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 50, 600]))
def test_labels_never_overlap_or_leave_the_image(seed, spread_px):
    rng = np.random.default_rng(seed)
    layout = LabelLayout(1080, np.zeros((0, 4)))
    for _ in range(2):
        anchors = (rng.uniform(0, 1080, 2) + rng.normal(0, spread_px, (10, 2))).clip(0, 1079)
        labels = [
            Label(str(index), "W" * rng.integers(1, 40), "1.0 mm", anchor, (0, 0, 0), 16)
            for index, anchor in enumerate(anchors)
        ]
        boxes = np.array([box for _, box in layout.arrange_labels(labels)])
        assert len(boxes) >= 4
        assert boxes.min() >= 0 and boxes.max() <= 1080
        for first, second in combinations(boxes, 2):
            assert np.any(first[:2] >= second[2:]) or np.any(second[:2] >= first[2:])
