"""lockstep's interface, with every exception class that onnxruntime raises."""

from lockstep import *  # noqa: F403
from lockstep import InvalidProtobuf as _InvalidProtobuf
from lockstep import NotImplemented as NotImplemented

from .build_and_package_info import __version__ as _version

NoModel = _InvalidProtobuf


def get_version_string() -> str:  # type: ignore[no-redef]
    """The release whose interface lockstep has."""
    return _version
