"""Everything that a running job writes, but for its checkpoints. No method raises or waits indefinitely.

The round loop only queues lines. One thread decodes them and formats the progress display. A second writes
the files and a third writes to stderr, so that either of those can stall without the other.
"""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from conduit_hpc.observe.background import BackgroundWriter, call_with_timeout
from conduit_hpc.observe.files import LineFile, replace_file
from conduit_hpc.observe.progress import Progress, is_scalars_line
from conduit_hpc.observe.terminal import write_stderr

FILE_TIMEOUT_SECONDS = 10.0  # for each step at the end of a job
MARKER_TIMEOUT_SECONDS = 60.0  # Longer, since a job without its marker is not requeued.
STDERR_TIMEOUT_SECONDS = 2.0


class RunLog:
    def __init__(self, output_directory: Path, run: dict[str, Any], *, tensorboard: bool) -> None:
        """`run` is the content of run.json."""
        self.row_count = 0  # The caller updates both counts, which the progress display shows.
        self.batch_count = 0
        self._directory = output_directory
        self._unwritten_run: str | None = json.dumps(run)
        self._metrics = LineFile(output_directory / "metrics.jsonl")
        self._counters = LineFile(output_directory / "counters.jsonl")
        self._tensorboard = None
        if tensorboard:
            from conduit_hpc.observe.board import TensorBoardWriter

            self._tensorboard = TensorBoardWriter(output_directory / "tensorboard")
        self._progress = Progress()
        self._warning_token = threading.Lock()  # Whoever acquires it prints the only warning.
        self._is_stalled = False
        self._stderr_writer = BackgroundWriter[str](lambda texts: write_stderr("".join(texts)))
        self._file_writer = BackgroundWriter[bytes](self._write_files)
        self._display_writer = BackgroundWriter[bytes](self._update_display)

    def submit_line(self, line: bytes) -> None:
        """Queue a result of `encode_scalars`, or a rank's counters."""
        self._display_writer.submit(line)
        if not self._file_writer.submit(line):
            self._warn_once("the logs", "lines arrive faster than the file system accepts them")

    def create_marker(self, name: str) -> None:
        try:
            call_with_timeout((self._directory / name).touch, MARKER_TIMEOUT_SECONDS)
        except OSError as error:
            message = f"cannot create '{self._directory / name}', so a job script will not requeue: {error}"
            self._stderr_writer.submit(self._progress.format_warning(message))

    def write_file(self, name: str, chunks: Iterable[str]) -> None:
        """Write a file at the end of the job. The caller's thread iterates `chunks`, up to any error."""
        with self._report_errors(name):
            replace_file(self._directory / name, chunks, self._run_file_step)

    def close(self) -> None:
        if not self._file_writer.close(0 if self._is_stalled else FILE_TIMEOUT_SECONDS):
            self._warn_once("the logs", "the file system does not respond")
        if self._display_writer.close(FILE_TIMEOUT_SECONDS):
            with self._report_errors("the summary"):
                self._stderr_writer.submit(self._progress.format_summary(self.row_count, self.batch_count))
        self._stderr_writer.close(STDERR_TIMEOUT_SECONDS)

    def _run_file_step(self, step: Callable[[], object]) -> None:
        if self._is_stalled:
            raise TimeoutError("the file system does not respond")
        try:
            call_with_timeout(step, FILE_TIMEOUT_SECONDS)
        except TimeoutError:
            self._is_stalled = True
            raise

    def _update_display(self, lines: list[bytes]) -> None:
        with self._report_errors("the progress line"):
            for line in lines:
                self._progress.add_entry(json.loads(line))
            if self._progress.is_due():
                self._stderr_writer.submit(self._progress.format_line(self.row_count, self.batch_count))

    def _write_files(self, lines: list[bytes]) -> None:
        if self._unwritten_run and (lines or not self._warning_token.locked()):
            with self._report_errors("run.json"):
                replace_file(self._directory / "run.json", [self._unwritten_run])
                self._metrics.append(b"")  # Both files exist from the start, even if they stay empty.
                self._counters.append(b"")
                self._unwritten_run = None
        lines_by_file: dict[LineFile, list[bytes]] = {}
        for line in lines:
            file = self._metrics if is_scalars_line(line) else self._counters
            lines_by_file.setdefault(file, []).append(line)
        for file, file_lines in lines_by_file.items():
            with self._report_errors(file.path.name):
                file.append(b"\n".join(file_lines) + b"\n")
        if self._tensorboard and lines:
            with self._report_errors("tensorboard"):
                self._tensorboard.write_entries(map(json.loads, lines))

    @contextmanager
    def _report_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn_once(name, getattr(error, "strerror", None) or str(error))

    def _warn_once(self, name: str, reason: str) -> None:
        if self._warning_token.acquire(blocking=False):
            message = (
                f"cannot write {name} in '{self._directory}': {reason}. "
                "The job continues, and its logs are incomplete"
            )
            self._stderr_writer.submit(self._progress.format_warning(message))
