"""`lockstep serve` as an operator starts it, on loopback."""

import contextlib
import http.client
import json
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from support.models import parse
from support.processes import PRINT_COMPILER_IMPORTS, run_script
from support.scoring import sample, save
from support.serving import (
    ONE,
    await_line,
    call,
    factor_of,
    save_certificate,
    save_scale,
    server,
    start,
    wait_until,
)

import lockstep
from lockstep.cli import main
from lockstep.scoring.model import _turn_to_compile
from lockstep.serving.listening import Listener

BATCHES = [np.int64([sample(key)] * (1 + key % 2)) for key in range(24)]


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """The ports of HTTP and gRPC, the certificate, and what `run` gives for the batches."""
    folder = tmp_path_factory.mktemp("secured")
    session = lockstep.InferenceSession(model := save(folder))
    (secret := folder / "token").write_text("sesame\r\n")
    certificate, key = save_certificate(folder)
    words = ["--tls-cert", certificate, "--tls-key", key, "--token-file", secret, "--grpc-port", 0]
    with server(model, *words, "--max-request-mb", 1, "--workers", 2) as (process, port):
        results = [session.run(None, {"ids": ids})[0] for ids in BATCHES]
        yield port, await_line(process, "gRPC"), str(certificate), results


def token():
    """The client adds to the headers that it is given."""
    return {"authorization": "Bearer sesame"}


def inputs(triton, ids, **form):
    return [triton.InferInput("ids", list(ids.shape), "INT64").set_data_from_numpy(ids, **form)]


def test_the_triton_client_gets_what_run_gives_over_http(secured):
    import gevent.ssl
    import tritonclient.http as triton

    port, _, certificate, results = secured
    tls = {"ssl_context_factory": lambda: gevent.ssl.create_default_context(cafile=certificate)}
    with triton.InferenceServerClient(
        f"127.0.0.1:{port}", concurrency=8, ssl=True, **tls
    ) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model", headers=token())
        assert not client.is_model_ready("other", headers=token())
        assert client.get_server_metadata(token())["name"] == "lockstep"
        assert client.get_model_metadata("model", headers=token())["outputs"][0]["name"] == "y"
        client.load_model("model", token())
        index = client.get_model_repository_index(token())
        assert index == [{"name": "model", "version": "1", "state": "READY"}]
        as_json = [triton.InferRequestedOutput("y", binary_data=False)]
        raw, text = inputs(triton, BATCHES[5]), inputs(triton, BATCHES[5], binary_data=False)
        for answer in (
            client.infer("model", raw, headers=token()),
            client.infer("model", text, "1", as_json, headers=token()),
            client.infer("model", raw, headers=token(), request_compression_algorithm="deflate"),
        ):
            assert_array_equal(answer.as_numpy("y"), results[5], strict=True)
        pending = [client.async_infer("model", inputs(triton, x), headers=token()) for x in BATCHES]
        for request, result in zip(pending, results, strict=True):
            assert_array_equal(request.get_result().as_numpy("y"), result, strict=True)
        for ids, headers, cause in [
            (np.int64([[99]]), token(), r"\[400\].*index 99"),
            (np.zeros((1, 1 << 17), np.int64), token(), r"\[413\].*1048576 bytes"),
            (BATCHES[0], None, r"\[401\].*token"),
        ]:
            with pytest.raises(triton.InferenceServerException, match=cause):
                client.infer("model", inputs(triton, ids), headers=headers)


def test_the_triton_client_gets_what_run_gives_over_grpc(secured):
    import tritonclient.grpc as triton

    _, port, certificate, results = secured
    tls = {"ssl": True, "root_certificates": certificate}
    with triton.InferenceServerClient(f"127.0.0.1:{port}", **tls) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model", headers=token())
        assert not client.is_model_ready("model", "2", headers=token())
        assert client.get_server_metadata(token()).name == "lockstep"
        (declared,) = client.get_model_metadata("model", headers=token()).inputs
        assert (declared.name, declared.datatype, declared.shape) == ("ids", "INT64", [-1, -1])

        def infer(ids, model="model", headers=None, **more):
            headers = headers or token()
            return client.infer(model, inputs(triton, ids), headers=headers, request_id="7", **more)

        with ThreadPoolExecutor(8) as threads:
            for answer, result in zip(threads.map(infer, BATCHES), results, strict=True):
                assert_array_equal(answer.as_numpy("y"), result, strict=True)
                assert answer.get_response().id == "7"
        classes = [triton.InferRequestedOutput("y", class_count=2)]
        for arguments, more, cause in [
            ([np.int64([[99]])], {}, "INVALID_ARGUMENT.*index 99"),
            ([BATCHES[0]], {"outputs": classes}, "INVALID_ARGUMENT.*classification"),
            ([BATCHES[0], "other"], {}, "NOT_FOUND"),
            ([BATCHES[0], "model", {"authorization": "Bearer open"}], {}, "UNAUTHENTICATED"),
            ([np.zeros((1, 1 << 17), np.int64)], {}, "RESOURCE_EXHAUSTED"),
        ]:
            with pytest.raises(triton.InferenceServerException, match=cause):
                infer(*arguments, **more)
        typed = triton.service_pb2.ModelInferRequest(model_name="model")
        tensor = typed.inputs.add(name="ids", datatype="INT64", shape=BATCHES[5].shape)
        tensor.contents.int64_contents.extend(BATCHES[5].ravel().tolist())
        answer = client._client_stub.ModelInfer(typed, metadata=list(token().items()))
        assert answer.raw_output_contents == [results[5].tobytes()]


def connect(stack, port, sent):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
    client.sendall(sent)
    return client


def head_of(body):
    return b"POST /v2/models/m/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body)


def is_live(port):
    with contextlib.suppress(ConnectionError):
        return call(port, "/v2/health/live") == (200, {"live": True})


def test_a_server_is_live_at_once_reloads_without_a_gap_and_drains(tmp_path):
    model, body = save_scale(tmp_path / "m.onnx", 2), json.dumps(ONE).encode()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        with _turn_to_compile(str(model)):
            process = stack.enter_context(start("serve", model, "--port", port))
            stack.callback(process.kill)
            wait_until(lambda: is_live(port))
            assert call(port, "/v2/health/ready")[0] == 503
            assert call(port, "/v2/models/m/infer", ONE)[0] == 503
        await_line(process, "Serving")
        assert call(port, "/v2/health/ready")[0] == 200

        def ask_until_reloaded(_):
            factors = [factor_of(port, "m")]
            while not reloaded.is_set():
                factors.append(factor_of(port, "m"))
            return [*factors, factor_of(port, "m")]

        save_scale(model, 3)
        assert factor_of(port, "m") == 2
        with ThreadPoolExecutor(2) as threads:
            reloaded = threading.Event()
            askers = threads.map(ask_until_reloaded, range(2))
            process.send_signal(signal.SIGHUP)
            try:
                await_line(process, "Serving")
            finally:
                reloaded.set()
            assert all(factors == sorted(factors) and factors[-1] == 3 for factors in askers)

        begun = [connect(stack, port, head_of(body) + body[:5]) for _ in range(8)]
        assert is_live(port)
        process.terminate()
        wait_until(lambda: not is_live(port))
        for client in begun:
            client.sendall(body[5:])
            assert b'"data":[3.0]' in client.makefile("rb").read()
        assert process.wait(60) == 0


def numbered(number, version=b"1.1", header=b""):
    """A request whose input is the number."""
    body = json.dumps({"inputs": [ONE["inputs"][0] | {"data": [number]}]}).encode()
    return head_of(body).replace(b"1.1\r\n", b"%b\r\n%b" % (version, header)) + body


def next_answer(stream):
    assert stream.readline() == b"HTTP/1.1 200 OK\r\n"
    length = int(http.client.parse_headers(stream)["content-length"])
    return json.loads(stream.read(length))["outputs"][0]["data"][0]


def check_kinds_of_connection(stack, port):
    """Answers come in order, and the last connection is closed for being idle."""
    for last in (numbered(4, b"1.0"), numbered(4, header=b"Connection: close\r\n"), numbered(4)):
        client = connect(stack, port, numbered(1) + numbered(2) + numbered(3))
        stream = stack.enter_context(client.makefile("rb"))
        assert [next_answer(stream) for _ in range(3)] == [2, 4, 6]
        client.sendall(last)
        assert (next_answer(stream), stream.read()) == (8, b"")


def check_an_offered_upgrade(stack, port):
    """Java's client sends these headers by default."""
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEA\r\n"
    last = numbered(4, header=offer)
    client = connect(stack, port, numbered(1, header=offer) + numbered(2) + last[:-5])
    stream = stack.enter_context(client.makefile("rb"))
    assert [next_answer(stream) for _ in range(2)] == [2, 4]
    client.sendall(last[-5:])
    assert next_answer(stream) == 8


def test_endless_headers_are_refused(tmp_path):
    with server(save_scale(tmp_path / "m.onnx", 2)) as (_, port), contextlib.ExitStack() as stack:
        client = connect(stack, port, b"GET /v2 HTTP/1.1\r\nLong: " + b"a" * (65 << 10))
        assert b"Headers may have up to 65536 bytes" in client.recv(1000)
        assert connect(stack, port, b"CONNECT a:1 HTTP/1.1\r\n\r\n").recv(12) == b"HTTP/1.1 400"
        check_an_offered_upgrade(stack, port)


@pytest.mark.parametrize("header", [b"", b"Connection: close\r\n"])
def test_an_idle_https_client_does_not_hold_up_the_stop(tmp_path, header):
    certificate, key = save_certificate(tmp_path)
    words = save_scale(tmp_path / "m.onnx", 2), "--tls-cert", certificate, "--tls-key", key
    with server(*words) as (process, port):
        context = ssl.create_default_context(cafile=certificate)
        plain = socket.create_connection(("127.0.0.1", port), 60)
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as client:
            client.sendall(numbered(1, header=header))
            with client.makefile("rb") as stream:
                assert next_answer(stream) == 2
            process.terminate()
            # TLS would wait for 30 seconds.
            assert process.wait(25) == 0


def test_a_grpc_client_that_takes_no_answer_does_not_hold_up_the_stop(tmp_path):
    import grpc
    from tritonclient.grpc.service_pb2 import ModelInferRequest

    wide = parse("(float[N] x) => (float y) { y = Tile(x, count) }", count=[1 << 22])
    onnx.save(wide, tmp_path / "m.onnx")
    tensor = {"name": "x", "datatype": "FP32", "shape": [1]}
    request = ModelInferRequest(model_name="m", inputs=[tensor], raw_input_contents=[bytes(4)])
    with (
        server(tmp_path / "m.onnx", "--grpc-port", 0, "--client-timeout", 1) as (process, _),
        grpc.insecure_channel(f"127.0.0.1:{await_line(process, 'gRPC')}") as channel,
    ):
        infer = channel.unary_stream("/inference.GRPCInferenceService/ModelInfer")
        (unread := infer(request.SerializeToString())).initial_metadata()
        process.terminate()
        assert process.wait(60) == 0
        unread.cancel()


def test_grpc_asks_for_the_token_before_it_reads_a_request(secured):
    import grpc

    _, port, certificate, _ = secured
    credentials = grpc.ssl_channel_credentials(Path(certificate).read_bytes())
    with grpc.secure_channel(f"127.0.0.1:{port}", credentials) as channel:
        infer, ended = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer"), Queue()
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            infer(iter(ended.get, None), timeout=30)
        ended.put(None)


def test_slow_clients_are_cut_off_and_hold_up_nobody(tmp_path):
    model = save_scale(tmp_path / "m.onnx", 2)
    with server(model, "--client-timeout", 1) as (_, port), contextlib.ExitStack() as stack:
        uploads = [connect(stack, port, head_of(bytes(9)) + b"{") for _ in range(64)]
        silent = [connect(stack, port, sent) for sent in (b"", b"GET /v2 HTTP/1.1\r\nHo")]
        assert is_live(port) and factor_of(port, "m") == 2
        check_kinds_of_connection(stack, port)
        assert all(x.makefile("rb").read().startswith(b"HTTP/1.1 408") for x in uploads)
        assert all(client.recv(1) == b"" for client in silent)


def test_a_warm_start_imports_neither_the_compiler_nor_ray_nor_arrow(tmp_path):
    script = """
import sys
from lockstep.serving import catalog, policy, repository, server
assert not catalog.Catalog(repository.Repository(sys.argv[1]).read, policy.Policy()).load()
assert not {"ray", "pyarrow", "grpc"} & set(sys.modules)
"""
    runs = [run_script(script + PRINT_COMPILER_IMPORTS, save(tmp_path)) for _ in range(2)]
    assert runs[1].stdout == "[]\n"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "example.com"])
def test_other_machines_get_in_only_with_a_token_or_on_request(tmp_path, monkeypatch, capsys, host):
    def never_bind(_):
        raise OSError("about to bind")

    def complaint(*words):
        assert main(["serve", str(save(tmp_path)), "--host", host, *words]) == 2
        return capsys.readouterr().err

    monkeypatch.setattr(Listener, "bind", never_bind)
    monkeypatch.delenv("LOCKSTEP_TOKEN", raising=False)
    assert "--allow-anonymous" in complaint()
    assert "about to bind" in complaint("--allow-anonymous")
    monkeypatch.setenv("LOCKSTEP_TOKEN", " ")
    assert "one word" in complaint()
    monkeypatch.setenv("LOCKSTEP_TOKEN", "sesame")
    assert "about to bind" in complaint()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("model.onnx --name a/b", "does not fit in a URL"),
        ("model.onnx --on reference", "cpu or cuda"),
        ("model.onnx --tls-cert model.onnx", "Cannot use the certificate"),
        ("model.onnx --tls-key model.onnx", "needs its certificate"),
        ("model.onnx --port TAKEN", "another --host or --port"),
        ("model.onnx --grpc-port TAKEN", "another --grpc-port"),
        ("text.onnx", "'text' cannot be loaded"),
        ("absent.onnx", "does not exist"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    save(tmp_path).with_stem("text").write_text("no model")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = words.replace("TAKEN", str(taken.getsockname()[1]))
        assert main(["serve", "--port", "0", *words.split()]) == 2
    assert cause in capsys.readouterr().err
