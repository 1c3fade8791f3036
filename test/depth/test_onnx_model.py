import pickle
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper

from endo_nav.config.settings import Settings
from endo_nav.geometry.frames import Frame
from endo_nav.pipeline.network_loader import load_depth_estimator
from endo_nav.runtime.errors import InputError


def test_onnx_model_gives_the_depth_with_a_default_sigma(tmp_path):
    graph = helper.make_graph(
        [helper.make_node("ReduceMean", ["image"], ["depth"], axes=[1])],
        "channel_mean",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 64, 64])],
        [helper.make_tensor_value_info("depth", TensorProto.FLOAT, [1, 1, 64, 64])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    path = tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString())
    frame = replace(
        Frame.make_blank(0, 256),
        image=np.full((256, 256, 3), 51, np.uint8),
        mask=np.ones((256, 256), bool),
    )
    depth_map = load_depth_estimator(Settings(depth_model=str(path)))(frame)
    assert np.allclose(depth_map.depth, 0.2)
    assert np.allclose(depth_map.sigma, 0.02)


@pytest.mark.parametrize("setting", ["weights", "depth_model"])
def test_loading_a_pickle_executes_no_code(tmp_path, setting):
    marker_path = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return marker_path.touch, ()

    path = tmp_path / "model.pt"
    path.write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError):
        load_depth_estimator(Settings(**{setting: str(path)}))
    assert not marker_path.exists()
