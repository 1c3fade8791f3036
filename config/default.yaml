# Every setting, at its default. Copy this file, or keep only the lines that you change.
/**:
  ros__parameters:
    # Where networks, training and fusion run; auto selects CUDA if usable
    device: "auto"
    # Frame rate of an image directory
    folder_fps: 30.0
    # The image topic of a bag that has several
    image_topic: ""
    # A depth topic (16UC1 or 32FC1) aligned to the image; makes the map metric
    depth_topic: ""
    # V4L2 pixel format, such as MJPG or YUYV; empty selects the fastest
    capture_format: ""
    # V4L2 frame rate; 0 selects the highest
    capture_fps: 0.0
    # Side of the undistorted crop, in pixels
    image_size: 384
    # Network weights from endo-nav adapt or endo-nav train
    weights: ""
    # An ONNX depth model that replaces the depth network
    depth_model: ""
    # Mask overexposed and underexposed pixels in the depth network's input
    trimming: true
    # Track on the augmentation network's output instead of a band-pass image
    augmentation: false
    # Compute dense descriptors, for loop closing and relocalization
    descriptors: true
    # Voxel size as a fraction of the median viewing depth
    voxel_share: 0.04
    # A saved map.sqlite to continue from
    resume: ""
    # A table (camera,start_s) of the endoscopes that follow the first one
    scopes: ""
    # DICOM series, by its index in endo-nav inspect; 0 is automatic
    ct_series: 0
    # Degrees between the first scope's shaft and its axis; 0 is estimated
    viewing_angle: 0.0
    # The patient's nostril that the endoscope entered first
    side: "unknown"
    # 3D Slicer markups of the fiducials to aim the endoscope at, in order
    landmarks: ""
    # 3D Slicer markups of targets to show and warn of
    targets: ""
    # A 3D Slicer segmentation or label volume of structures to show and warn of
    structures: ""
    # Distance from a tip to a target or structure that raises an alert
    warn_within_mm: 3.0
    # Subscribe to compressed frames, for a node on another host
    compressed: false
    # Prefix of every TF frame; empty selects the ROS namespace, and / none
    frame_prefix: ""
    # OpenIGTLink server port (3D Slicer uses 18944); 0 is off
    igtl_port: 0
    # The address that OpenIGTLink listens on
    igtl_address: "127.0.0.1"
