<?xml version="1.0"?>
<package format="3">
  <name>endo_nav</name>
  <version>0.1.0</version>
  <description>Real-time navigation for endoscopic surgery, from a plain monocular endoscope. Research software, not a medical device.</description>
  <maintainer email="endo_nav@example.invalid">The endo_nav project</maintainer>
  <license>Apache-2.0</license>

  <!-- The Python libraries are listed in setup.py; several have no rosdep key. -->
  <exec_depend>ament_index_python</exec_depend>
  <exec_depend>builtin_interfaces</exec_depend>
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>geometry_msgs</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>nav_msgs</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend version_gte="7.1.4">rclpy</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>rviz2</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>
  <exec_depend>tf2_msgs</exec_depend>
  <exec_depend>visualization_msgs</exec_depend>

  <test_depend>python3-pytest</test_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
