import tomllib

from tripwatch.cli import main
from tripwatch.config.file import read

SAMPLE = """
[defaults]
timeout = "5s"
[breakers.payments]
trip.any = [{ net_failures = 3 }, { failure_rate = 1, last = 9 }, { all = [{ net_failures = 2 }] }]
ignore = ["KeyError"]
[breakers."api.example.com"]
timeout = false
probe_timeout = inf
"""


def test_check_prints_effective_settings_as_a_file_that_means_the_same(tmp_path, capsys):
    original, printed = tmp_path / "breakers.toml", tmp_path / "printed.toml"
    original.write_text(SAMPLE)
    assert main(["check", str(original)]) == 0
    printed.write_text(capsys.readouterr().out)
    payments, api = tomllib.loads(printed.read_text())["breakers"].values()
    assert (payments["timeout"], api["timeout"], api["probes"]) == ("5s", False, 2)
    for name, options in read(original, {}).items():
        assert options.items() <= read(printed, {})[name].items()


def test_check_fails_on_a_mistake_or_a_missing_file(tmp_path, capsys):
    path = tmp_path / "breakers.toml"
    assert main(["check", str(path)]) == 1
    path.write_text("[breakers.api]\ntimout = 5")
    assert main(["check", str(path)]) == 1
    assert capsys.readouterr() == (
        "",
        f"tripwatch: {path}: No such file or directory\n"
        f"tripwatch: {path}: [breakers.api] there is no key 'timout'; did you mean timeout?\n",
    )
