"""The life of one rank's process: start, watch, end."""
