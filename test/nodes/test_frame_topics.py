from dataclasses import replace

import numpy as np
import pytest

from endo_nav.geometry.frames import Frame, make_sensor_depth_map
from endo_nav.geometry.lens import LensPrior
from endo_nav.nodes.transport.frame_topics import FramePacket, FramePublisher, subscribe_to_frames


@pytest.mark.parametrize("ros_arguments", [[], ["-p", "compressed:=true"]])
def test_a_frame_survives_its_topics(listener, stage_node):
    frame = Frame.make_blank(7, 64, "the image is dark")
    frame = replace(
        frame,
        image=np.full((64, 64, 3), (200, 90, 40), np.uint8),
        mask=np.tri(64, dtype=bool),
        sensor_depth=make_sensor_depth_map(np.tri(64, dtype=np.float32), frame.camera),
        lens_prior=LensPrior.from_array(np.arange(11.0, -1, -1)),
    )
    publisher = FramePublisher(stage_node)
    packets = []
    subscribe_to_frames(stage_node, packets.append)
    listener.wait_until(lambda: publisher.publish_frame(FramePacket(frame, 1, 2, 3)) or packets)
    received = packets[0].frame
    assert replace(packets[0], frame=None) == FramePacket(None, 1, 2, 3)
    assert (received.stamp_ns, received.invalid_reason) == (7, "the image is dark")
    assert received.camera == frame.camera and np.array_equal(received.mask, frame.mask)
    assert np.allclose(received.image, frame.image, atol=2)
    assert np.array_equal(received.sensor_depth.depth, frame.sensor_depth.depth)
    assert np.array_equal(received.lens_prior.to_array(), frame.lens_prior.to_array())
