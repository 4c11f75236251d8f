"""A router's link to a node, for benchmarks in which every request runs to its end."""


class CalmLink:
    def want_cache(self) -> None:
        """The benchmark announces any pages unasked."""

    def cancel(self, attempt: int) -> None:
        raise AssertionError("every request runs to its end")

    def release(self) -> None:
        raise AssertionError("no node drains")

    def close_session(self, name: str) -> None:
        raise AssertionError("no session is opened")

    def flush(self, flush_id: int) -> None:
        raise AssertionError("no cache is flushed")
