"""Install the project as a user would, and run the README's example outside the checkout."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INSTALLED = """
import pathlib, pipe_adapter
home = pathlib.Path(pipe_adapter.__file__).parent
assert home.parent.name == "site-packages", home
assert (home / "py.typed").exists()
"""


def python(*args: str | Path, cwd: Path) -> None:
    subprocess.run([sys.executable, "-I", *args], cwd=cwd, check=True)


def main() -> None:
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python("-m", "build", "--quiet", "--outdir", folder, ROOT, cwd=folder)
        for source in (next(folder.glob("*.whl")), f"git+{ROOT.as_uri()}"):
            python("-m", "pip", "install", "--quiet", source, cwd=folder)
            python("-c", INSTALLED + example, cwd=folder)
            script = folder / "old.py"
            script.write_text("from fairscale.nn import Pipe\n")
            command = Path(sys.executable).with_name("pipe-adapter")
            subprocess.run([command, "migrate", "--write", script], cwd=folder, check=True)
            assert "pipe_adapter" in script.read_text()
            python("-m", "pip", "uninstall", "--quiet", "--yes", "pipe-adapter", cwd=folder)
            print(f"ok: {source}")


if __name__ == "__main__":
    main()
