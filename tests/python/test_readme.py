"""The README's example runs as written."""

import re
import subprocess
import sys
from pathlib import Path


def test_the_example_trains():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    run = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    losses = [float(line) for line in run.stdout.split()]
    assert len(losses) == 10
    assert losses[-1] < 0.6 * losses[0]
