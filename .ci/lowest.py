"""Prints each required dependency, and each extra's, pinned to its declared lower bound."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
# The otlp extra would lift the SDK above its own lower bound.
extras = project["optional-dependencies"].keys() - {"otlp", "all", "dev"}
requirements = [each for extra in extras for each in project["optional-dependencies"][extra]]
for requirement in sorted({*project["dependencies"], *requirements}):
    if not requirement.startswith("tripwatch["):
        print(requirement.replace(">=", "=="))
