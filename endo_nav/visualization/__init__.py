"""Images, HTML, video and exports. These draw a state and decide nothing."""
