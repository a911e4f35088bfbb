"""The `serve` command. It imports the server when it starts."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from lockstep.cli import options
from lockstep.cli.extras import require_extra
from lockstep.cli.operators import OperatorFile
from lockstep.cli.terminal import say
from lockstep.errors import InvalidArgument

if TYPE_CHECKING:
    from lockstep.serving.server import Serving


def serve(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="An .onnx file, an engine, an hf:// address, or a folder of models.",
        ),
    ],
    name: Annotated[
        str | None, Option(help="The model's name in URLs, by default that of its file.")
    ] = None,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    grpc_port: Annotated[
        int | None, Option(min=0, max=65535, help="Also answer gRPC, on this port.")
    ] = None,
    token_file: Annotated[
        Path | None, Option(metavar="FILE", help="Has the bearer token. Or set LOCKSTEP_TOKEN.")
    ] = None,
    allow_anonymous: Annotated[
        bool, Option("--allow-anonymous", help="Let other machines in without a token.")
    ] = False,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="A PEM certificate chain.")
    ] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its private key.")] = None,
    address: options.Address = None,
    on: options.CompiledOn = None,
    precision: options.OwnPrecision = None,
    operators: OperatorFile = None,
    only: options.Only = None,
    max_request_mb: Annotated[int, Option(min=1, help="The largest request, in MiB.")] = 64,
    max_queue: Annotated[
        int, Option(min=1, help="The most unanswered requests for a model.")
    ] = 1024,
    client_timeout: Annotated[
        float, Option(min=0.01, max=86400, help="The seconds that a client has to send a request.")
    ] = 60.0,
    batch_size: options.BatchSize = 32,
    workers: options.Workers = 0,
    threads: options.WorkerThreads = 0,
) -> None:
    """Serve models over HTTP and gRPC, in the Open Inference Protocol."""
    require_extra("serve" if address is None else "ray")
    from lockstep.serving.listening import Listener, read_token
    from lockstep.serving.policy import Policy
    from lockstep.serving.repository import Repository

    policy = Policy(read_token(token_file), max_request_mb << 20, max_queue, client_timeout)
    listener = Listener(host, port, grpc_port, tls_cert, tls_key)
    listener.check(may_be_public=allow_anonymous or policy.token is not None)
    device, mode = on and on.value, precision and precision.value
    repository = Repository(model, name, device, mode, tuple(only or ()), batch_size)
    if address is None:
        from lockstep.serving.catalog import Catalog
        from lockstep.serving.server import serve_here

        serve_here(Catalog(repository.read, policy, workers, threads), listener, _announce)
        return
    if grpc_port is not None:
        raise InvalidArgument("On Ray, the server speaks HTTP alone. Leave out --grpc-port.")
    from lockstep.ray.cluster import connected

    with connected(address):
        from lockstep.ray.deployment import Deployment, serve_on_ray

        serve_on_ray(Deployment(repository, policy, workers, threads), listener, _announce)


def _announce(serving: "Serving") -> None:
    for name, versions in serving.versions.items():
        several = "" if versions == ["1"] else f" (versions {', '.join(versions)})"
        say(f"Serving {serving.url}/v2/models/{name}{several} until Ctrl+C.")
    if serving.grpc_address is not None:
        say(f"gRPC is at {serving.grpc_address}")
    sys.stdout.flush()
