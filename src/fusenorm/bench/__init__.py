"""What stands behind the command line and the demo. None of it is public API."""
