import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns its exit status, stdout and stderr."""
    from nncc.cli import main

    def run(*arguments: object) -> tuple[int, str, str]:
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
