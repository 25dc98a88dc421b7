"""Where results go: the run folder, the terminal and MLflow. Private."""
