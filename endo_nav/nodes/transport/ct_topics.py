"""The CT's surface, and the map's distance to it, for RViz."""

import numpy as np
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import ColorRGBA

from endo_nav.geometry.frames import SECOND_NS
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import invert_transform, remove_scale, transform_points
from endo_nav.nodes.base import LATCHED_QOS, StageNode
from endo_nav.nodes.bringup.frame_ids import CT_FRAME, MAP_FRAME
from endo_nav.nodes.transport.conversions import make_point_cloud, make_pose_message
from endo_nav.nodes.transport.markers import (
    MarkerPublisher,
    make_delete_all_marker,
    make_mesh_marker,
)
from endo_nav.registration.airway import Airway
from endo_nav.runtime.arrays import Array
from endo_nav.visualization.colors import map_distances_to_colors

_REDRAW_DISPLACEMENT_MM = 0.3
_SURFACE_COLOR = ColorRGBA(r=0.7, g=0.8, b=1.0, a=0.18)
_RGB_PACKING = np.array([1 << 16, 1 << 8, 1], np.uint32)


class CtPublisher:
    """Shows the CT while the map is registered.

    The surface is posed in the `map` frame: `ct` is linked to it only while the endoscope has a
    pose in the CT, and RViz reports an error for a marker that it cannot transform.
    """

    def __init__(self, node: StageNode, airway: Airway) -> None:
        self._airway = airway
        self._ct_frame_id = node.get_frame_id(CT_FRAME)
        self._map_frame_id = node.get_frame_id(MAP_FRAME)
        self._distances = node.create_publisher(PointCloud2, "endo_nav/map/distance", LATCHED_QOS)
        self._surface = MarkerPublisher(node, "endo_nav/ct")
        self._surface_similarity: Array | None = None
        self._stamp_ns = 0
        self._is_shown = True  # RViz may still show what this node published before a restart
        self.hide_ct()

    def hide_ct(self) -> None:
        if not self._is_shown and not self._surface.needs_resend:
            return
        self._is_shown = False
        self._surface_similarity = None
        self._surface.needs_resend = False
        self._surface.publish_markers([make_delete_all_marker(self._map_frame_id)])
        columns = dict.fromkeys(("x", "y", "z", "rgb", "distance_mm"), np.zeros(0))
        self._distances.publish(make_point_cloud(self._stamp_ns, self._map_frame_id, **columns))

    def show_ct(self, stamp_ns: int, similarity: Array, map_points: Array) -> None:
        """`similarity` takes `map_points`, (N, 3) in map units, to the CT in metres."""
        if stamp_ns < self._stamp_ns - SECOND_NS:
            self._surface.needs_resend = True  # RViz deletes its markers when time jumps back
        self._stamp_ns = stamp_ns
        self._is_shown = True
        self._publish_distances(transform_points(similarity, map_points))
        if self._surface.has_subscribers and self._needs_redraw(similarity, map_points):
            self._surface.needs_resend = False
            self._surface_similarity = similarity
            self._publish_surface(invert_transform(remove_scale(similarity)))

    def _needs_redraw(self, similarity: Array, map_points: Array) -> bool:
        if self._surface.needs_resend or self._surface_similarity is None:
            return True
        displacements = transform_points(similarity - self._surface_similarity, map_points)
        return bool(1000 * np.abs(displacements).max(initial=0) > _REDRAW_DISPLACEMENT_MM)

    def _publish_distances(self, ct_points: Array) -> None:
        distances_mm = self._airway.sdf_mm.interpolate_values(1000 * ct_points)
        colors = map_distances_to_colors(np.abs(distances_mm)).astype(np.uint32)
        cloud = make_point_cloud(
            self._stamp_ns,
            self._ct_frame_id,
            **dict(zip("xyz", ct_points.T, strict=True)),
            rgb=(colors @ _RGB_PACKING).view(np.float32),
            distance_mm=distances_mm,
        )
        self._distances.publish(cloud)

    def _publish_surface(self, T_map_ct: Array) -> None:
        mesh_mm = self._airway.display_mesh
        marker = make_mesh_marker(
            self._map_frame_id,
            CT_FRAME,
            0,
            Mesh(mesh_mm.vertices / 1000, mesh_mm.faces),
            pose=make_pose_message(T_map_ct),
            color=_SURFACE_COLOR,
        )
        self._surface.publish_markers([marker])
