"""Finds the cause of a wrong answer: `compare`, `bisect` and `reduce`."""

from lockstep.tools.diagnose.bisection import Bisection, bisect
from lockstep.tools.diagnose.comparison import compare
from lockstep.tools.diagnose.examination import Setup
from lockstep.tools.diagnose.reduction import Reduction, reduce
from lockstep.tools.diagnose.results import Comparison

__all__ = ["Bisection", "Comparison", "Reduction", "Setup", "bisect", "compare", "reduce"]
