"""The release whose interface lockstep has. There is no `cuda_version`: no toolkit is used."""

from lockstep.compat import ONNXRUNTIME_VERSION

package_name = "onnxruntime"
__version__ = ONNXRUNTIME_VERSION
