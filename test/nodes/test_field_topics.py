import av

from endo_nav.geometry.frames import Frame
from endo_nav.ingest.raw_image import RawImage
from endo_nav.nodes.transport.field_topics import FieldImagePublisher, subscribe_to_field_images


def test_every_second_image_is_skipped_while_frames_are_slow(listener, stage_node):
    publisher = FieldImagePublisher(stage_node)
    stamps_ns = []
    subscribe_to_field_images(stage_node, lambda stamp_ns, _: stamps_ns.append(stamp_ns))
    raw_image = RawImage(0, av.VideoFrame(64, 64, "rgb24"))

    def publish_image(stamp_ns, latency_ms):
        publisher.publish_image(raw_image, None, Frame.make_blank(stamp_ns, 64), latency_ms)

    listener.wait_until(lambda: publish_image(0, 1) or stamps_ns)
    for stamp_ns in (2, 4):
        publish_image(stamp_ns - 1, 100)
        publish_image(stamp_ns, 100)
        listener.wait_until(lambda stamp_ns=stamp_ns: stamp_ns in stamps_ns)
    publish_image(5, 1)
    listener.wait_until(lambda: 5 in stamps_ns)
    assert [each for each in stamps_ns if each] == [2, 4, 5]
