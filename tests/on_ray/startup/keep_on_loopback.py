"""Runs first in each worker of the tests' cluster.

Every Serve replica opens a gRPC port on all interfaces, and Ray has no setting for that.
"""

from ray._common import tls_utils

_add_port = tls_utils.add_port_to_grpc_server
tls_utils.add_port_to_grpc_server = lambda server, _: _add_port(server, "127.0.0.1:0")
