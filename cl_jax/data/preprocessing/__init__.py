"""What the values mean. It is decided on the first source, stored, and applied to all later inputs."""
