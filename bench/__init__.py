"""The benchmark. `python -m bench --help` lists its parts."""
