"""Keeps control codes and secrets out of what Python and libraries print for a command: logs, warnings, tracebacks.

Any of them can quote a user or a model. They are cleaned where they are made, since a target can add handlers.
"""

import logging
import sys
import threading
import traceback
import warnings
from functools import partial
from typing import Any

from agent_utilities.models.masking import Masker, rewrite_record
from agent_utilities.models.printing import without_controls

_make_record, _format_warning = logging.getLogRecordFactory(), warnings.formatwarning


def clean_logs_and_tracebacks() -> None:
    """Clean every log record, warning and uncaught exception of this process, from now on."""
    logging.setLogRecordFactory(_cleaned_record)
    warnings.formatwarning = _cleaned_warning
    sys.excepthook = lambda _, error, __: _print_traceback(error)
    threading.excepthook = lambda it: _print_traceback(it.exc_value, f"Exception in {it.thread}:\n")
    sys.unraisablehook = lambda it: _print_traceback(it.exc_value, f"{it.err_msg or 'Exception ignored'}:\n")


def _cleaned(masker: Masker, text: str) -> str:
    return masker.text(without_controls(text))


def _cleaned_record(*args: Any, **options: Any) -> logging.LogRecord:
    record = _make_record(*args, **options)
    rewrite_record(record, partial(_cleaned, Masker()))
    return record


def _cleaned_warning(*args: Any, **options: Any) -> str:
    return _cleaned(Masker(), _format_warning(*args, **options))


def _print_traceback(error: BaseException | None, heading: str = "") -> None:
    if error is not None and not isinstance(error, SystemExit):  # That is how a thread ends quietly.
        sys.stderr.write(_cleaned(Masker(), heading + "".join(traceback.format_exception(error))))
