"""These methods solve for a head from sums over fixed features."""
