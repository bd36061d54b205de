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
[groups.http]
max_size = 9
[breakers."http/*.example.com:443"]
shadow = true
"""


def test_check_prints_effective_settings_as_a_file_that_means_the_same(tmp_path, capsys):
    original, printed = tmp_path / "breakers.toml", tmp_path / "printed.toml"
    original.write_text(SAMPLE)
    assert main(["check", str(original)]) == 0
    printed.write_text(capsys.readouterr().out)
    payments, api, _ = tomllib.loads(printed.read_text())["breakers"].values()
    assert (payments["timeout"], api["timeout"], api["probes"]) == ("5s", False, "adaptive")
    before, after = (read(path, path.read_bytes(), {}) for path in (original, printed))
    for name, options in before.breakers.items():
        assert options.items() <= after.breakers[name].items()
    assert before.groups["http"][1:] == after.groups["http"][1:]
    assert before.groups["http"].options.items() <= after.groups["http"].options.items()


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


def test_check_knows_which_names_automatic_guarding_uses(tmp_path, capsys):
    path = tmp_path / "breakers.toml"
    path.write_text('[breakers."api.example.com:443"]\nshadow = false')
    assert main(["check", "--auto", str(path)]) == 1
    assert 'begin it with "http/" or "grpc/"' in capsys.readouterr().err
    path.write_text('[breakers."http/api.example.com:443"]\nshadow = false')
    assert main(["check", "--auto", str(path)]) == 0
