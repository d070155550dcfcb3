"""The exceptions of onnxruntime. Each is also the error that an engine would raise."""

from planish.errors import InputError, ModelError, PlanishError, UnsupportedError

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(PlanishError):
    """A run was terminated, or something else failed that has no class of its own."""


class InvalidArgument(InputError):
    """A feed, or the name of an output, does not fit the model."""


class NoSuchFile(ModelError):
    """There is no file at the model's path."""


class InvalidProtobuf(ModelError):
    """What was given is no ONNX model."""


class InvalidGraph(ModelError):
    """The model contradicts itself or the options."""


class NotImplemented(UnsupportedError):
    """The model or an option needs something that planish lacks."""


# Applications catch these too, though planish has no cause to raise them.
class EPFail(PlanishError): ...


class EngineError(PlanishError): ...


class ModelLoaded(PlanishError): ...


class NoModel(PlanishError): ...


class NotFound(PlanishError): ...


class RuntimeException(PlanishError): ...


# Where onnxruntime raises one of Python's own.
class MissingInput(InvalidArgument, ValueError): ...


class NoModelType(ModelError, TypeError): ...


class Misuse(PlanishError, RuntimeError): ...


class BadBinding(InputError, RuntimeError): ...


_COUNTERPARTS = {
    PlanishError: Fail,
    InputError: InvalidArgument,
    ModelError: InvalidGraph,
    UnsupportedError: NotImplemented,
}


def translated(error: PlanishError, kind: type[PlanishError] | None = None) -> PlanishError:
    """Give the same error in the class that onnxruntime has for it."""
    kind = kind or _COUNTERPARTS.get(type(error), type(error))
    return kind(error.message, error.hint).with_traceback(error.__traceback__)
