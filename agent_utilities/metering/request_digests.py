"""Digests that let a resumed run recognise a request whose size it knows."""

import hashlib
import json

from agent_utilities.models.text import as_text


class RequestDigests:
    """Digests the texts of a conversation's requests, reading only those that each adds to the one before."""

    def __init__(self, model_name: str) -> None:
        self._start = f"[{json.dumps(model_name)}, [".encode()
        self._texts: list[str] = []
        self._hash = hashlib.sha256(self._start)

    def of(self, texts: list[str]) -> str:
        """Return `digest([model_name, texts])`, which is what stored runs have."""
        if texts[: len(self._texts)] != self._texts:
            self._texts, self._hash = [], hashlib.sha256(self._start)
        for text in texts[len(self._texts) :]:
            self._hash.update(f"{', ' if self._texts else ''}{json.dumps(as_text(text))}".encode())
            self._texts.append(text)
        whole = self._hash.copy()
        whole.update(b"]]")
        return whole.hexdigest()
