"""Finds out what this machine can run, what is wrong with it, and how to put that right.

`probing` describes the machine as an `Environment`. The findings are pure functions of that.
"""

from lockstep.tools.doctor.findings import diagnose, gpu_findings
from lockstep.tools.doctor.probing import ModelRequest, examine, probe_cuda

__all__ = ["ModelRequest", "diagnose", "examine", "gpu_findings", "probe_cuda"]
