"""Child processes take a share of a large model's LLVM work, and change nothing else."""

import sys

import pytest
from support.compiling import compile_for
from support.models import parse

from lockstep.compiler.codegen.llvm import pool
from lockstep.compiler.codegen.llvm.machine import compile_object
from lockstep.runtime.processor import host_target

MODEL = parse("(float[N, 7] x) => (float y) { e = Exp(x) y = Softmax(e) }")


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(pool, "most_children", lambda: 1)
    monkeypatch.setattr(pool, "_CHARACTERS_FOR_A_CHILD", 1)
    monkeypatch.setattr(pool, "_from_children", {})


def test_a_child_gives_the_same_code_while_this_process_is_busy():
    *_, first, second = (source.text for source in compile_for(MODEL).sources.values())
    llvm, target = pool.LlvmPool(), host_target()
    llvm.expect(first)
    code = llvm.compile(first, target, lambda: llvm.compile(second, target, pytest.fail))
    child = llvm._idle.get()
    llvm.close()
    assert code == compile_object(second, target) and not child.alive


@pytest.mark.parametrize("executable", ["/bin/false", "/missing/python"])
def test_a_child_that_cannot_start_is_not_missed(monkeypatch, executable):
    objects = compile_for(MODEL).program.objects
    monkeypatch.setattr(sys, "executable", executable)
    assert compile_for(MODEL).program.objects == objects


def test_an_application_that_embeds_python_is_never_started_again(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    assert pool.most_children() == 0
