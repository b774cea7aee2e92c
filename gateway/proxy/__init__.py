"""Handles client requests. `dispatch` sends each one to `guarded`, `shadow` or `passthrough`."""
