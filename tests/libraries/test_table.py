"""The table knows classes by name, so a library that renames one must fail a test."""

import importlib

import pytest

from tripwatch.breaker.libraries import LIBRARIES

# Where a package's errors are defined, if not in the package itself.
MODULES = {
    "aiohttp": ["aiohttp", "aiohttp.http"],
    "botocore": ["botocore.exceptions", "botocore.parsers"],
    "DB-API": ["sqlite3"],
    "django": ["django.core.exceptions", "django.http"],
    "google": ["google.api_core.exceptions"],
    "redis": ["redis.exceptions"],
    "requests": ["requests.exceptions"],
    "sqlalchemy": ["sqlalchemy.exc", "sqlalchemy.orm.exc"],
    "urllib3": ["urllib3.exceptions"],
    "werkzeug": ["werkzeug.exceptions"],
}


@pytest.mark.parametrize("package", LIBRARIES)
def test_every_name_is_an_error_of_that_package(package):
    modules = [importlib.import_module(name) for name in MODULES.get(package, [package])]
    for name in " ".join(LIBRARIES[package]).split():
        [kind] = {getattr(module, name) for module in modules if hasattr(module, name)}
        assert issubclass(kind, Exception)
        assert kind.__name__ == name
        assert package in (kind.__module__.partition(".")[0], "DB-API")
