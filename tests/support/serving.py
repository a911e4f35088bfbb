"""Starts `lockstep serve` on loopback, and asks it things."""

import contextlib
import datetime
import http.client
import ipaddress
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx

import lockstep
from support.models import parse

SCALE = "(float[N] x) => (float y) { y = Mul(x, w) }"
ONE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}


def save_scale(path, factor):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(parse(SCALE, w=np.float32(factor)), path)
    return path


def start(*words, **options):
    """`python -m lockstep`, whether or not it is installed."""
    paths = [str(Path(lockstep.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, "-m", "lockstep", *map(str, words)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


def await_line(process, start):
    """The port in the next line that starts so."""
    line = next(line for line in process.stdout if line.startswith(start))
    return int(re.search(r"127\.0\.0\.1:(\d+)", line)[1])


@contextlib.contextmanager
def server(*words):
    """The process and its port, once it is ready. It must end well."""
    with start("serve", *words, "--port", 0) as process:
        try:
            yield process, await_line(process, "Serving")
        finally:
            process.terminate()
            try:
                status = process.wait(120)
            finally:
                process.kill()
    assert status == 0


def call(port, path, body=None):
    """The status, and the JSON."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as client:
        client.request("GET" if body is None else "POST", path, body and json.dumps(body))
        answer = client.getresponse()
        return answer.status, json.loads(answer.read())


def factor_of(port, model):
    status, answer = call(port, f"/v2/models/{model}/infer", ONE)
    assert status == 200, answer
    return answer["outputs"][0]["data"][0]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def save_certificate(folder):
    """A self-signed one for 127.0.0.1, and its key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    return folder / "cert.pem", folder / "key.pem"
