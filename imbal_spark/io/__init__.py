"""Reading a source as one snapshot, and publishing to a target safely."""
