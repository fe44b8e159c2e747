"""A job is one method with one configuration and one seed. These modules hold its data and its progress."""
