"""The two errors that users see: a request that is refused, and a process that cannot start."""

from baton.proto import inference_pb2 as pb


class StartError(Exception):
    """A process cannot start. The message is one line that names the cause."""


class RequestError(Exception):
    """A request failed. `param` names the field at fault, if there is one."""

    def __init__(self, message: str, param: str = "", code: pb.ErrorCode = pb.ERROR_CODE_INVALID_REQUEST) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code

    @classmethod
    def from_proto(cls, error: pb.Error) -> "RequestError":
        return cls(error.message, error.param, error.code)

    def to_proto(self) -> pb.Error:
        return pb.Error(code=self.code, message=self.message, param=self.param)
