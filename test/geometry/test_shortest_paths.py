import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.graph import MCP_Geometric

from endo_nav.geometry.shortest_paths import compute_path_costs


@given(arrays(np.uint8, (4, 5, 6), elements=st.sampled_from([0, 1, 8])))
def test_path_costs_match_skimage(costs):
    costs[1, 2, 0] = 1
    expected = MCP_Geometric(np.where(costs > 0, costs, -1.0)).find_costs([(1, 2, 0)])[0]
    np.testing.assert_allclose(compute_path_costs(costs, np.array([1, 2, 0])), expected)
