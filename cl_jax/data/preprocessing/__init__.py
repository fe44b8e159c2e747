"""What the values mean is decided on the first source, stored, and applied to all later inputs."""
