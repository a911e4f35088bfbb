"""The server of the Open Inference Protocol, over HTTP and gRPC. Needs the extra `serve`."""
