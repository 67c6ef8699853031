"""Nearest neighbor search. Other packages import only `search`."""
