"""A job never mixes the results of two versions of a file that its operators read."""

import compileall
import shutil

import numpy as np
import pytest
from support.scoring import own_job, own_results, save_operators

from lockstep.batch.worker import WorkersLost
from lockstep.cli import main

READ = "float((HERE / 'factor.txt').read_text())"
# The top of the operator file, the factor as its function finds it, and the file that holds it.
READERS = {
    "at import": (f"FACTOR = {READ}", "FACTOR", "factor.txt"),
    "in each call": ("", READ, "factor.txt"),
    "once": (f"factor = functools.cache(lambda: {READ})", "factor()", "factor.txt"),
    "by NumPy": ("", "float(np.loadtxt(HERE / 'factor.txt'))", "factor.txt"),
    "mapped": ("", "float(bytes(np.memmap(HERE / 'factor.txt')))", "factor.txt"),
    "by a relative name": ("", "float(Path('factor.txt').read_text())", "factor.txt"),
    "in a thread": ("", f"ThreadPoolExecutor().submit(lambda: {READ}).result()", "factor.txt"),
    "after a temporary file": ("tempfile.TemporaryFile(dir=HERE).close()", READ, "factor.txt"),
    "from a late module": ("", "__import__('acme_late').FACTOR", "acme_late.py"),
}


def set_factor(folder, factor):
    (folder / "factor.txt").write_text(str(factor))
    (folder / "acme_late.py").write_text(f"FACTOR = {factor}")
    # With bytecode, an import does not open the source.
    compileall.compile_file(folder / "acme_late.py", force=True, quiet=1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "own").mkdir()
    set_factor(folder, 2)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def command(tmp_path, capsys):
    """The complaint, which is empty if the job has finished."""
    words = own_job(tmp_path)

    def run(operators):
        status = main(list(map(str, [*words, "--operators", operators])))
        return capsys.readouterr().err if status else ""

    return run


@pytest.mark.parametrize(("top", "factor", "file"), READERS.values(), ids=READERS)
def test_a_job_resumes_only_with_the_same_files(command, crew, folder, top, factor, file):
    operators = save_operators(folder, factor, top)
    crew.stop_after(2, OSError("The disk is full."))
    assert "disk is full" in command(operators)
    set_factor(folder, 30)
    assert f"{file}', which its operators read, has changed. Restore" in command(operators)
    set_factor(folder, 2)
    assert not command(operators)
    assert crew.scored == [0, 1, 2, 3] and own_results(folder.parent) == [2] * 4


def test_a_file_that_is_gone_is_named(command, crew, folder):
    operators = save_operators(folder, READ)
    crew.stop_after(2, OSError())
    command(operators)
    (folder / "factor.txt").unlink()
    assert "factor.txt', which its operators read, is gone" in command(operators)


@pytest.mark.parametrize("reader", ["in each call", "by a relative name"])
def test_a_copy_of_the_folder_is_held_to_the_same_data(command, crew, folder, monkeypatch, reader):
    operators = save_operators(folder, READERS[reader][1])
    crew.stop_after(2, OSError())
    command(operators)
    monkeypatch.chdir(copy := shutil.copytree(folder, folder.with_name("copy")))
    set_factor(copy, 30)
    assert "has changed" in command(copy / operators.name)
    set_factor(copy, 2)
    shutil.rmtree(folder)
    assert not command(copy / operators.name)


def test_a_worker_that_replaces_a_lost_one_refuses_changed_data(command, crew, folder):
    operators = save_operators(folder, "FACTOR", f"FACTOR = {READ}")
    crew.stop_after(2, WorkersLost(), lambda: set_factor(folder, 30))
    assert "factor.txt', which the operators read, has changed since" in command(operators)
    assert own_results(folder.parent) == [2] * 2
    set_factor(folder, 2)
    assert not command(operators) and own_results(folder.parent) == [2] * 4


def test_a_change_under_a_running_worker_stops_the_job(command, crew, folder, monkeypatch):
    score = crew.score

    def score_and_change(*arguments):
        for report in score(*arguments):
            yield report
            set_factor(folder, 30)

    monkeypatch.setattr(crew, "score", score_and_change)
    assert "has changed since the job began" in command(save_operators(folder, READ))
    assert own_results(folder.parent) == [2]


def test_what_operators_write_themselves_does_not_hinder_a_job(command, crew, folder):
    (folder / "calls.log").touch()
    top = """
def factor():
    calls = (HERE / 'calls.log').read_text()
    (HERE / 'calls.log').write_text(calls + '.')
    with tempfile.TemporaryDirectory() as scratch:
        os.link(HERE / 'factor.txt', scratch + '/linked')
        return float(Path(scratch, 'linked').read_text())
"""
    operators = save_operators(folder, "factor()", top)
    crew.stop_after(2, OSError())
    command(operators)
    assert not command(operators) and own_results(folder.parent) == [2] * 4


def test_a_job_without_records_of_files_resumes(command, crew, folder):
    operators = save_operators(folder, READ)
    crew.stop_after(2, OSError())
    command(operators)
    shutil.rmtree(folder.parent / "out/_lockstep/read")
    assert not command(operators) and crew.scored == [0, 1, 2, 3]


def test_worker_processes_record_data_from_elsewhere_and_no_library(command, folder, tmp_path):
    np.save(data := tmp_path / "factor.npy", 2)
    top = f"import colorsys, rich.json\nFACTOR = float(np.load({str(data)!r}))"
    operators = save_operators(folder, "FACTOR", top, crashes_while=(crash := tmp_path / "crash"))
    crash.touch()
    assert "lost 3 times" in command(operators)
    crash.unlink()
    assert len(list(tmp_path.glob("out/_lockstep/read/*"))) == len([operators, data])
    np.save(data, 30)
    assert "factor.npy', which its operators read, has changed" in command(operators)
    np.save(data, 2)
    assert not command(operators) and own_results(tmp_path) == [2] * 4
