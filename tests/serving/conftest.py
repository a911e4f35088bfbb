import importlib.util

# `make` always installs the server. A machine that only runs the GPU tests from source may lack it.
collect_ignore_glob = [] if importlib.util.find_spec("uvicorn") else ["test_*.py"]
