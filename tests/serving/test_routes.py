"""The HTTP routes, called as an ASGI server calls them."""

import asyncio
import gzip
import json
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from prometheus_client.parser import text_string_to_metric_families
from support.scoring import SUM, count_runs, expected, save
from support.serving import wait_until

from lockstep import DeviceError
from lockstep.scoring.model import Model
from lockstep.serving.catalog import Catalog
from lockstep.serving.policy import Policy
from lockstep.serving.repository import Repository
from lockstep.serving.routes import Application

INFER, LENGTH, LIMIT = "/v2/models/m/infer", "inference-header-content-length", 200_000


def open_endpoint(folder, graph=SUM, batch_size=32, **policy):
    repository = Repository(str(save(folder, graph)), "m", batch_size=batch_size)
    catalog = Catalog(repository.read, Policy(most_bytes=LIMIT, **policy))
    assert catalog.load() == {}
    return Application(catalog)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    return open_endpoint(tmp_path_factory.mktemp("model"))


def echo(folder, element):
    return open_endpoint(folder, f"({element}[N] ids) => ({element} y) {{ y = Identity(ids) }}")


async def send(endpoint, body, headers=None, method="POST", path=INFER):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    chunks = [body[:5], body[5:]]

    async def receive():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    pairs = [(name.encode(), str(value).encode()) for name, value in (headers or {}).items()]
    scope = {"type": "http", "method": method, "path": path, "headers": pairs}
    messages = asyncio.Queue()
    await endpoint(scope, receive, messages.put)
    head, rest = messages.get_nowait(), messages.get_nowait()
    named = {name.decode(): value.decode() for name, value in head["headers"]}
    return SimpleNamespace(status_code=head["status"], headers=named, body=rest["body"])


def ask(*arguments, **keywords):
    response = asyncio.run(send(*arguments, **keywords))
    return response.status_code, json.loads(response.body, parse_constant=pytest.fail)


def request(*, extra=None, **fields):
    entry = {"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [1, 2]} | fields
    return {"inputs": [entry], **(extra or {})}


def with_bytes(raw, size=None, **fields):
    sizes = {"binary_data_size": len(raw) if size is None else size}
    head = json.dumps(request(data=None, parameters=sizes, **fields)).encode()
    return head + raw, {LENGTH: len(head)}


def test_health_and_metadata(endpoint):
    def get(path):
        return ask(endpoint, b"", method="GET", path=path)

    assert get("/v2/health/live") == (200, {"live": True})
    assert get("/v2/health/ready") == (200, {"ready": True})
    assert get("/v2")[1]["extensions"] == ["binary_tensor_data"]
    assert get("/v2/models/m/versions/1/ready") == (200, {"name": "m", "ready": True})
    inputs = get("/v2/models/m")[1]["inputs"]
    assert inputs == [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}]
    absent = ["/", "/v2/models/other/ready", "/v2/models/m/versions/2", "/v2/models/m/config"]
    assert [get(path)[0] for path in [*absent, INFER]] == [404] * 4 + [405]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (request(), None),
        (request(data=[[1, 2.0]], parameters=None, extra={"outputs": None, "id": None}), None),
        (json.dumps(request(), indent=1).replace("\n", "\r\n").encode("utf-8-sig"), None),
        (json.dumps(request()).encode("utf-16"), None),
        (gzip.compress(json.dumps(request()).encode(), mtime=0), {"content-encoding": "gzip"}),
        with_bytes(np.int64([1, 2]).tobytes()),
    ],
    ids=["plain", "nested", "windows", "utf-16", "gzip", "raw"],
)
def test_each_spelling_of_a_request_gets_the_same_answer(endpoint, body, headers):
    output = {"name": "y", "datatype": "FP32", "shape": [1, 4], "data": expected([1, 2]).tolist()}
    answer = {"model_name": "m", "model_version": "1", "outputs": [output]}
    assert ask(endpoint, body, headers) == (200, answer)


@pytest.mark.parametrize(
    ("element", "datatype", "data", "raw"),
    [
        ("bool", "BOOL", [True, False], b"\1\0"),
        ("int8", "INT8", [-128, 127], b"\x80\x7f"),
        ("uint64", "UINT64", [2**64 - 1, 1], np.uint64([2**64 - 1, 1]).tobytes()),
        ("float16", "FP16", [0.5, "-Infinity"], np.float16([0.5, -np.inf]).tobytes()),
        ("bfloat16", "BF16", [1.5, -2], np.array([1.5, -2], ml_dtypes.bfloat16).tobytes()),
        ("double", "FP64", [0.1, "NaN"], np.float64([0.1, np.nan]).tobytes()),
        ("string", "BYTES", ["é\0", ""], b"\3\0\0\0\xc3\xa9\0\0\0\0\0"),
        ("float", "FP32", [], b""),
    ],
)
def test_each_type_goes_from_json_to_bytes_and_back(tmp_path, element, datatype, data, raw):
    endpoint, form = echo(tmp_path, element), {"datatype": datatype, "shape": [len(data)]}
    wishes = {"id": "7", "parameters": {"binary_data_output": True}}
    response = asyncio.run(send(endpoint, request(data=data, extra=wishes, **form)))
    length = int(response.headers[LENGTH])
    head = json.loads(response.body[:length])
    assert head["id"] == "7"
    assert head["outputs"] == [{"name": "y", **form, "parameters": {"binary_data_size": len(raw)}}]
    assert response.body[length:] == raw
    assert ask(endpoint, *with_bytes(raw, **form))[1]["outputs"][0]["data"] == data


def test_requests_with_the_same_json_keep_their_own_tensors(tmp_path):
    graph = "(int64[N] ids, int64[N] k) => (int64 y) { y = Sub(ids, k) }"
    endpoint, form = open_endpoint(tmp_path, graph), {"datatype": "INT64", "shape": [1]}
    raw_ids, raw_k = (
        {"name": x, **form, "parameters": {"binary_data_size": 8}} for x in ("ids", "k")
    )

    def difference(inputs, numbers, **extra):
        head = json.dumps({"inputs": inputs, **extra}).encode()
        status, answer = ask(endpoint, head + np.int64(numbers).tobytes(), {LENGTH: len(head)})
        return (answer["outputs"][0]["data"], answer.get("id")) if status == 200 else status

    for number in (5, 9):
        assert difference([raw_k, raw_ids], [1, number]) == ([number - 1], None)
        assert difference([raw_k, raw_ids], [1, number], id='"') == ([number - 1], '"')
        assert difference([{"name": "k", **form, "data": [2]}, raw_ids], [number])[0] == [
            number - 2
        ]
        assert difference([raw_k, raw_ids], [1, number, 0]) == 400


def raw_answer(endpoint, raw, extra=None, **fields):
    """The JSON and the raw bytes of the answer to a raw request."""
    wishes = {"parameters": {"binary_data_output": True}, **(extra or {})}
    response = asyncio.run(send(endpoint, *with_bytes(raw, extra=wishes, **fields)))
    assert int(response.headers["content-length"]) == len(response.body)
    length = int(response.headers.get(LENGTH, len(response.body)))
    return json.loads(response.body[:length]), response.body[length:]


def test_requests_and_answers_of_one_length_keep_their_own_forms(endpoint):
    for first, shape in enumerate([[2, 3], [2, 3], [3, 2], [3, 2], [2, 3]]):
        ids = np.arange(first, first + 6).reshape(shape)
        as_json = {"outputs": [{"name": "y", "parameters": {"binary_data": False}}]}
        for extra in ({}, {}, {"id": "a"}, {"id": "b"}, as_json):
            head, raw = raw_answer(endpoint, ids.tobytes(), extra, shape=shape)
            (output,) = head["outputs"]
            assert (head.get("id"), output["shape"]) == (extra.get("id"), [shape[0], 4])
            assert bool(raw) == (extra is not as_json)
            found = output.get("data", np.frombuffer(raw, np.float32))
            assert_allclose(found, expected(ids).ravel(), atol=1e-6)


def test_raw_strings_of_one_shape_keep_their_own_lengths(tmp_path):
    endpoint = echo(tmp_path, "string")
    for raw in (b"\1\0\0\0a", b"\1\0\0\0b", b"\2\0\0\0ab"):
        head, found = raw_answer(endpoint, raw, datatype="BYTES", shape=[1])
        assert (head["outputs"][0]["parameters"]["binary_data_size"], found) == (len(raw), raw)


BAD_REQUESTS = {
    "not JSON": (b"{", None),
    "recursion": (b"[" * 100_000, None),
    "Expected an object": ([], None),
    "'inputs' of the request must be a list": ({}, None),
    "['ids'] are missing": (request(name="other"), None),
    "among the inputs twice": ({"inputs": request()["inputs"] * 2}, None),
    "no input 'z'": ({"inputs": request()["inputs"] + request(name="z")["inputs"]}, None),
    "must be INT64, not 'FP32'": (request(datatype="FP32"), None),
    "'data' of input 'ids'": (request(data=None), None),
    "cannot hold 1.5": (request(data=[1, 1.5]), None),
    f"cannot hold {2**63}": (request(data=[1, 2**63]), None),
    "holds '2'": (request(data=[1, "2"]), None),
    "holds None": (request(data=[1, None]), None),
    "differ in length": (request(data=[[1, 2], []]), None),
    "must list sizes": (request(shape=[-1, 2]), None),
    "has 2 elements": (request(shape=[10**9, 10**9]), None),
    "but has [2]": (request(shape=[2]), None),
    "index 10 is out of range": (request(data=[1, 10]), None),
    "no output ['z']": (request(extra={"outputs": [{"name": "z"}]}), None),
    "lacks 'shared_memory_region'": (request(parameters={"shared_memory_region": "r"}), None),
    "Keep one": (request(parameters={"binary_data_size": 0}), None),
    "must be from 1 to": (request(), {LENGTH: 9999}),
    "8 bytes are left": with_bytes(bytes(8), 16),
    "belong to no input": with_bytes(bytes(17), 16),
    "each element takes 8": with_bytes(bytes(15)),
    "not valid gzip": (request(), {"content-encoding": "gzip"}),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_is_told_its_fault(endpoint, cause):
    status, answer = ask(endpoint, *BAD_REQUESTS[cause])
    assert status == 400
    assert cause in answer["error"]


def test_values_that_a_type_cannot_hold_are_refused(tmp_path):
    texts, form = echo(tmp_path, "string"), {"datatype": "BYTES", "shape": [1]}
    assert "middle of a string" in ask(texts, *with_bytes(b"\5\0\0\0ab", **form))[1]["error"]
    assert "not UTF-8" in ask(texts, *with_bytes(b"\1\0\0\0\xff", **form))[1]["error"]
    body = request(datatype="FP16", shape=[1], data=[70000])
    assert "cannot hold 70000" in ask(echo(tmp_path, "float16"), body)[1]["error"]


def test_the_size_limit_holds_however_a_body_arrives(endpoint):
    padded = json.dumps(request()).encode().ljust(LIMIT)
    assert ask(endpoint, padded)[0] == 200
    assert ask(endpoint, padded + b" ")[0] == 413
    assert ask(endpoint, b"", {"content-length": LIMIT + 1})[0] == 413
    assert ask(endpoint, gzip.compress(padded + b" "), {"content-encoding": "gzip"})[0] == 413


def measures(endpoint, headers=None):
    text = asyncio.run(send(endpoint, b"", headers, "GET", "/metrics")).body.decode()
    samples = [x for family in text_string_to_metric_families(text) for x in family.samples]
    return {(x.name, x.labels.get("status")): x.value for x in samples}


def test_waiting_requests_share_a_run_and_a_bad_one_fails_alone(tmp_path, monkeypatch):
    endpoint, feeds = open_endpoint(tmp_path), count_runs(monkeypatch)
    served = endpoint._catalog.find("m", None)
    wait_until(served.model.independence.is_prepared)
    batches = [np.int64([[i, 1]] * (1 + i % 2)) for i in range(11)]

    async def together():
        runs = [asyncio.ensure_future(served.batcher.run({"ids": ids})) for ids in batches]
        await asyncio.sleep(0)
        runs[0].cancel()
        return await asyncio.gather(*runs[1:], return_exceptions=True)

    *good, bad = asyncio.run(together())
    assert "index 10" in str(bad)
    for ids, result in zip(batches[1:-1], good, strict=True):
        assert_allclose(result["y"], expected(ids))
    assert len(feeds[0]["ids"]) == 15
    found = measures(endpoint)
    assert found["lockstep_batch_rows_sum", None] == 14 > found["lockstep_batch_rows_count", None]
    assert found["lockstep_queued_requests", None] == 0


@pytest.mark.parametrize(
    ("size", "warnings"), [(32, 1), (32, 1), (1, 0)], ids=["cold", "warm", "1"]
)
def test_requests_that_would_mix_run_alone_and_the_start_says_so(tmp_path, caplog, size, warnings):
    graph = "(float[N] ids) => (float y) { [across] y = Softmax<axis=0>(ids) }"
    endpoint = open_endpoint(tmp_path, graph, size)
    assert caplog.text.count("one by one, as Softmax node 'across'") == warnings

    async def together():
        bodies = [request(datatype="FP32", shape=[1], data=[x]) for x in range(4)]
        return await asyncio.gather(*(send(endpoint, body) for body in bodies))

    for _ in range(2):
        assert all(b'"data":[1.0]' in answer.body for answer in asyncio.run(together()))
        wait_until(endpoint._catalog.find("m", None).model.independence.is_prepared)


def test_a_full_queue_refuses_in_json_and_recovers(tmp_path, monkeypatch):
    endpoint, run, may_run = open_endpoint(tmp_path, most_queued=3), Model.run, threading.Event()
    monkeypatch.setattr(Model, "run", lambda *arguments: may_run.wait() and run(*arguments))

    async def flood():
        accepted = [asyncio.ensure_future(send(endpoint, request())) for _ in range(3)]
        await asyncio.sleep(0)
        refused = await send(endpoint, request())
        may_run.set()
        return refused, await asyncio.gather(*accepted)

    refused, accepted = asyncio.run(flood())
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "--max-queue" in json.loads(refused.body)["error"]
    assert [x.status_code for x in accepted] + [ask(endpoint, request())[0]] == [200] * 4
    found = measures(endpoint)
    assert [found["lockstep_requests_total", status] for status in ("200", "503")] == [4, 1]
    for name in ("request", "queue"):
        assert found[f"lockstep_{name}_seconds_count", None] == 4


def test_the_memory_of_waiting_bodies_is_bounded_and_given_back(endpoint, monkeypatch):
    monkeypatch.setattr(endpoint.budget, "left", 100)
    assert ask(endpoint, json.dumps(request()).encode().ljust(101))[0] == 503
    assert [ask(endpoint, body)[0] for body in (b"{", request(), request())] == [400, 200, 200]
    assert endpoint.budget.left == 100


def test_all_but_the_health_routes_need_the_token(tmp_path):
    endpoint = open_endpoint(tmp_path, token="sesame")
    guarded = [("GET", f"/v2{x}") for x in ("", "/models/m", "/models/m/ready", "/models/other")]
    guarded += [("POST", f"/v2/repository/{x}") for x in ("index", "models/m/load")]
    for method, path in [*guarded, ("GET", "/metrics"), ("POST", INFER)]:
        for value in ("", "Bearer", "Bearer sesam\xe9", "Basic sesame"):
            assert ask(endpoint, request(), {"authorization": value}, method, path)[0] == 401
    assert ask(endpoint, request(), {"authorization": "bearer sesame"})[0] == 200
    assert ask(endpoint, b"", None, "GET", "/v2/health/ready")[0] == 200


@pytest.mark.parametrize(("is_sticky", "status"), [(False, 200), (True, 503)])
def test_only_a_sticky_device_error_ends_readiness(tmp_path, monkeypatch, is_sticky, status):
    def fail(*_):
        raise DeviceError("CUDA_ERROR_ILLEGAL_ADDRESS")

    endpoint = open_endpoint(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Model, "run", fail)
        if is_sticky:
            patch.setattr(Model, "check_device", fail)
        assert ask(endpoint, request())[0] == 500
    for path in ("/v2/health/ready", "/v2/models/m/ready"):
        assert ask(endpoint, b"", None, "GET", path)[0] == status
    assert ask(endpoint, request())[0] == status
