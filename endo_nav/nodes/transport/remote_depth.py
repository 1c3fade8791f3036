"""Depth from the depth node, behind the interface of a local estimator."""

import logging
from collections import OrderedDict
from threading import Condition

from std_msgs.msg import Header

from endo_nav.geometry.frames import DepthMap, Frame
from endo_nav.nodes.base import StageNode
from endo_nav.nodes.bringup.frame_ids import OPTICAL_FRAME
from endo_nav.nodes.transport.conversions import make_header
from endo_nav.nodes.transport.frame_topics import DEPTH_REQUEST_TOPIC, subscribe_to_depth

logger = logging.getLogger(__name__)

_CACHE_SIZE = 30


class RemoteDepthEstimator:
    """`stamp_offset_ns` is added to a frame's stamp to give its stamp on the topics."""

    def __init__(self, node: StageNode) -> None:
        self.stamp_offset_ns = 0
        self._frame_id = node.get_frame_id(OPTICAL_FRAME)
        self._timeout_s = node.settings.nodes.depth_timeout_s
        self._depth_maps: OrderedDict[int, DepthMap] = OrderedDict()
        self._condition = Condition()
        self._request_publisher = node.create_publisher(Header, DEPTH_REQUEST_TOPIC, 5)
        subscribe_to_depth(node, self._store_depth_map)

    @property
    def is_connected(self) -> bool:
        return bool(self._request_publisher.get_subscription_count())

    def _store_depth_map(self, stamp_ns: int, depth_map: DepthMap) -> None:
        with self._condition:
            self._depth_maps[stamp_ns] = depth_map
            if len(self._depth_maps) > _CACHE_SIZE:
                self._depth_maps.popitem(last=False)
            self._condition.notify_all()

    def __call__(self, frame: Frame) -> DepthMap | None:
        """Return the depth of `frame`, or None after `nodes.depth_timeout_s`."""
        stamp_ns = frame.stamp_ns + self.stamp_offset_ns
        with self._condition:
            if stamp_ns not in self._depth_maps:
                self._request_publisher.publish(make_header(stamp_ns, self._frame_id))
            self._condition.wait_for(lambda: stamp_ns in self._depth_maps, self._timeout_s)
            depth_map = self._depth_maps.get(stamp_ns)
        if depth_map is None:
            logger.info("No depth within depth_timeout_s=%g", self._timeout_s)
        return depth_map
