"""Progress and epoch logs, on a terminal and in a file."""

import io
import logging
import sys

import pytest

from salt_common.utils.console import configure_logging, show_progress


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def record_training_output(monkeypatch):
    """Return a function that simulates three epochs with the given stream as stderr, and returns what it received."""
    loggers = [logging.getLogger(package) for package in ("salt_common", "salt_client", "salt_server")]
    original_levels = [logger.level for logger in loggers]
    for logger in loggers:
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", False)
    configure_logging(logging.Formatter())
    log = logging.getLogger("salt_client.training")

    def simulate_training(stream, terminal_type="xterm"):
        with monkeypatch.context() as patch:
            patch.setenv("TERM", terminal_type)
            patch.setattr(sys, "stderr", stream)
            with show_progress() as progress:
                for epoch in (1, 2, 3):
                    for step in range(10):
                        progress("Training", 10 * (epoch - 1) + step, 30)
                    progress("Validating", 1, 1)
                    log.info("Epoch %d", epoch, extra={"epoch": epoch})
                log.info("Early stopping")
            log.info("After the run", extra={"epoch": 4})
        return stream.getvalue()

    yield simulate_training
    for logger, level in zip(loggers, original_levels, strict=True):
        logger.setLevel(level)


@pytest.mark.parametrize(("stream_type", "terminal_type"), [(io.StringIO, "xterm"), (TerminalStream, "dumb")])
def test_log_has_one_line_for_each_epoch_and_stage(record_training_output, stream_type, terminal_type):
    assert record_training_output(stream_type(), terminal_type).splitlines() == [
        *("Training...", "Validating..."),
        *("Epoch 1", "Epoch 2", "Epoch 3"),
        *("Early stopping", "After the run"),
    ]


def test_progress_bar_replaces_epoch_lines_on_a_terminal(record_training_output):
    output = record_training_output(TerminalStream())
    assert "1/1" in output
    assert "Epoch" not in output
    assert "Training..." not in output
    assert "Early stopping" in output
    assert "After the run" in output
