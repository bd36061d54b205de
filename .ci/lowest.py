"""Prints each required dependency, and each extra's, pinned to its declared lower bound."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
# The otlp extra would lift the SDK above its own lower bound.
extras = project["optional-dependencies"].keys() - {"otlp", "all", "dev"}
for requirement in project["dependencies"]:
    print(requirement.replace(">=", "=="))
for extra in sorted(extras):
    for requirement in project["optional-dependencies"][extra]:
        print(requirement.replace(">=", "=="))
