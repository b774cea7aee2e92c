"""The files under deploy/, and the programs that judge them."""

import shutil
import subprocess
from pathlib import Path

import yaml

from .timing import PATIENCE

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def program(name):
    found = shutil.which(name)
    assert found, f"these tests need {name} on the PATH; `make test` installs it"
    return found


def run(*command, **options):
    """Returns the output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=3 * PATIENCE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def image_environment():
    """The IDEMGW_ variables that the Dockerfile sets."""
    words = (ROOT / "Dockerfile").read_text().split()
    return dict(word.split("=") for word in words if word.startswith("IDEMGW_"))
