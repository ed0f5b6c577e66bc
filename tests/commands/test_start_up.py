import subprocess
import sys

SCRIPT = """
import contextlib, sys
from art_vit.cli import main

for line in ["--help", "--version", "run --help", "run --nonsense", "run", "run absent.toml", "finetune", "list x"]:
    sys.argv = ["art-vit", *line.split()]
    with contextlib.suppress(SystemExit):
        main()
print("loaded:", sorted({"torch", "art", "numpy"} & set(sys.modules)))
"""


def test_help_version_and_usage_errors_load_neither_torch_nor_art():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    assert "art-vit 0." in output and output.endswith("loaded: []\n")


def test_a_command_prints_a_warning_without_its_place_in_the_source():
    script = "import warnings; from art_vit import cli; cli.app = lambda: warnings.warn('No gradients.'); cli.main()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stderr == "Warning: No gradients.\n"
