"""From frames, files and arrays to a checked study."""
