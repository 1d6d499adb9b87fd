"""Ray, storage and MLflow. Nothing here knows about smoke."""
