import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import venv

import pytest

from pipe_adapter.cli.main import main

pytestmark = pytest.mark.slow

RUN = [sys.executable, "-m", "pipe_adapter", "run"]
SERVED = "import torchgpipe; print(torchgpipe.__spec__.origin)\n"
SHIM = "pipe-adapter shim"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, source, mode=0o644):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "w") as file:
        file.write(textwrap.dedent(source))
    os.chmod(name, mode)


def run(*words, **options):
    done = subprocess.run([*RUN, *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    "target",
    [
        ["job.py"],
        ["--", "job.py"],
        ["-m", "job"],
        ["python", "job.py"],
        ["app"],
        ["./tool"],
        ["tool"],
    ],
    ids=" ".join,
)
def test_every_kind_of_target_gets_the_shims_and_its_arguments(target):
    source = SERVED + "import sys; print(__name__, sys.argv[1:])"
    write("job.py", source)
    write("app/__main__.py", source)
    write("tool", f"#!{sys.executable}\n{source}", 0o755)
    arguments = ["--cpu", "-m", "-h", "--", "--version", "two words", "", "$HOME", "é"]
    done = run(*target, *arguments)
    assert done.stdout == f"{SHIM}\n__main__ {arguments}\n"
    assert done.stderr == ""


def test_the_script_starts_as_under_python():
    write("job.py", "import sys; print(sys.path, sys.argv, __file__, 'torch' in sys.modules)")
    plain = subprocess.check_output([sys.executable, "job.py"], text=True)
    assert run("job.py").stdout == plain


def test_input_and_exit_status_pass_through():
    write("job.py", "import sys; sys.exit(int(input()))")
    assert subprocess.run([*RUN, "job.py"], input="7\n", text=True).returncode == 7
    assert run("-", input=SERVED).stdout == f"{SHIM}\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGPIPE])
def test_signals_reach_the_target(number):
    with subprocess.Popen([*RUN, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        cat.stdin.write(b"ready\n")
        cat.stdin.flush()
        cat.stdout.readline()
        if number == signal.SIGINT and signal.getsignal(number) == signal.SIG_IGN:
            pytest.skip("a background job inherits an ignored SIGINT")
        cat.send_signal(number)
        assert cat.wait(timeout=60) == -number


def test_cpu_flag_sets_the_variable():
    write("job.py", "import os; print(os.environ.get('PIPE_ADAPTER_CPU'))")
    assert run("--cpu", "job.py").stdout == "1\n"
    assert run("job.py").stdout == "None\n"


@pytest.mark.parametrize("words", [[], ["run"], ["migrate"]])
def test_help_ends_with_an_example(words, capsys):
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    assert capsys.readouterr().out.splitlines()[-1].startswith("example: pipe-adapter ")


def test_children_get_the_shims():
    write(
        "job.py",
        f"""
        import multiprocessing, subprocess, sys

        def child():
            {SERVED}

        if __name__ == "__main__":
            subprocess.run([sys.executable, "-c", {SERVED!r}], check=True)
            for method in ("spawn", "forkserver", "fork"):
                process = multiprocessing.get_context(method).Process(target=child)
                process.start()
                process.join()
        """,
    )
    assert run("job.py").stdout.splitlines() == [SHIM] * 4


def test_pytest_gets_the_shims():
    write("test_old.py", f"def test_served():\n    {SERVED}")
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert SHIM in run("pytest", "-s", "test_old.py", env=environment).stdout


def test_torchrun_workers_get_the_shims():
    if not shutil.which("torchrun", path=os.path.dirname(sys.executable)):
        pytest.skip("this build of torch has no torchrun command")
    write("job.py", "import os, torchgpipe; os.write(1, torchgpipe.__spec__.origin.encode())")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    assert run("torchrun", *flags, "--monitor_interval=0.1", "job.py").stdout == SHIM * 2


@pytest.mark.parametrize("nested", [[], RUN], ids=["once", "nested"])
def test_an_existing_sitecustomize_runs_once(nested):
    write(
        "site/sitecustomize.py",
        "import builtins; builtins.runs = [*vars(builtins).get('runs', []), 1]\nmine = 1",
    )
    write("job.py", SERVED + "import sitecustomize; print(runs, sitecustomize.mine)")
    path = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
    done = run(*nested, "job.py", env={**os.environ, "PYTHONPATH": path})
    assert done.stdout == f"{SHIM}\n[1] 1\n"


def test_a_python_without_the_package_gets_the_shims_and_no_file_changes(tmp_path):
    venv.create("other", symlinks=True)
    before = sorted(tmp_path.rglob("*"))
    assert run("other/bin/python", "-c", SERVED).stdout == f"{SHIM}\n"
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "name what to run"), (["-m"], "name what to run"), (["lost.py"], "lost.py is neither")],
)
def test_a_missing_target_is_explained(words, message, capsys):
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err


def test_a_bad_interpreter_line_is_explained():
    write("tool", "#!/no/such/python\n", 0o755)
    done = subprocess.run([*RUN, "./tool"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "check its #! line" in done.stderr
