"""lockstep under onnxruntime's name."""

import lockstep as _lockstep
from lockstep import *  # noqa: F403
from lockstep.compat import real_folders as _real_folders

from .capi import _pybind_state, onnxruntime_inference_collection  # noqa: F401
from .capi.build_and_package_info import __version__ as __version__
from .capi.build_and_package_info import package_name as package_name
from .capi.onnxruntime_pybind11_state import get_version_string as get_version_string

version, cuda_version = __version__, ""
lockstep_version = _lockstep.__version__

# Tools that only edit models, such as `onnxruntime.quantization`, come from the real package.
__path__ += _real_folders()  # noqa: F405
