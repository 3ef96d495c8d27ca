"""Print the lowest version that pyproject.toml allows of each dependency, with those of the named extras."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [requirement for name in sys.argv[1:] for requirement in project["optional-dependencies"][name]]
print(*(requirement.replace(">=", "==") for requirement in project["dependencies"] + extras))
