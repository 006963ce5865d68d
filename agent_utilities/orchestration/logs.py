"""Masks secrets in what the package logs, as they are in a result's `error`."""

import logging

from agent_utilities.orchestration.masking import Masker


def _mask(record: logging.LogRecord) -> bool:
    masker, message = Masker(), record.getMessage()
    if (masked := masker.text(message)) != message:
        record.msg, record.args = masked, ()
    if record.exc_info and record.exc_info[1]:
        traceback = logging.Formatter().formatException(record.exc_info)
        record.exc_text = masker.text(traceback)
        if record.exc_text != traceback:  # A handler could print the exception itself.
            record.exc_info = None
    return True


logger = logging.getLogger("agent_utilities")
logger.addFilter(_mask)  # For every module's records, since the engine imports this before any run.
