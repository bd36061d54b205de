import re
from pathlib import Path
from types import SimpleNamespace

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def load_recipes():
    """The names that the page's code defines, so that what is tested is what is published."""
    names = {"__name__": "recipes"}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), names)
    return names


@pytest.fixture
def recipes():
    return SimpleNamespace(**load_recipes())
