"""Which errors count against a circuit.

An error is taken apart into chains. A chain runs from the error through its explicit causes, and
splits at each exception group into one chain for each member. Each chain is judged alone, and the
worst verdict stands for the whole error.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias

from tripwatch.breaker.errors import RejectedError
from tripwatch.breaker.libraries import CLIENT_FAULT, UNSTATED, classify
from tripwatch.breaker.libraries import Verdict as Verdict
from tripwatch.core import checks
from tripwatch.core.states import FAILURE, IGNORED, SUCCESS, Outcome
from tripwatch.telemetry.fields import error_type_of

ErrorTest: TypeAlias = Callable[[Any], object]
ErrorFilter: TypeAlias = type[BaseException] | tuple[type[BaseException], ...] | ErrorTest
Chain: TypeAlias = tuple[BaseException, ...]

# These bound the work for one error, whatever its shape.
MAX_DEPTH = 32
MAX_CHAINS = 10_000

# A function may make many requests, so its usual time says little about a longer timeout for one.
_TINY_TIMEOUT = 0.05

# The names of errors that say no more than "something inside went wrong".
_MERE_WRAPPERS = frozenset({"Exception", "RuntimeError", "RetryError"})


def judge_error(
    error: BaseException,
    ignore: ErrorTest,
    failure_on: ErrorTest,
    on_fault: Callable[[str, Exception], None],
    outcome: Outcome | None = None,
    is_too_short: Callable[[float], bool] | None = None,
    took: float = 0.0,
) -> Verdict | None:
    """What an error says of the dependency, or None for a cancellation.

    An adapter's `outcome` takes the place of `failure_on`. A predicate that raises is reported to
    `on_fault`, and the error is then ignored. `is_too_short` says whether a caller's timeout would
    cut off even a usual good call. Where an error does not state that timeout, the time that the
    call `took` stands in, since the timeout cannot have been longer.
    """
    verdicts: list[Verdict | None] = []
    culprit = "judging an error"
    try:
        for chain in _chains(error):
            culprit, outer = "ignore", _outermost(chain)
            if not isinstance(outer, Exception):
                verdicts.append(_judge_interruption(outer, ignore, failure_on))
            elif (rejection := _rejection_in(chain)) is not None:
                verdicts.append(Verdict(IGNORED, error_type_of(rejection)))
            # `ignore` does not follow causes, or `ignore=OSError` would hide most outages.
            elif ignore(outer) or (outer is not error and _lists_class_of(ignore, error)):
                verdicts.append(Verdict(IGNORED, error_type_of(outer)))
            else:
                culprit = "failure_on"
                verdicts.append(_judge_exception(chain, failure_on, outcome, is_too_short, took))
    except Exception as fault:
        on_fault(culprit, fault)
        return Verdict(IGNORED)
    return verdicts[0] if len(verdicts) == 1 else max(verdicts, key=_severity)


def is_failure_by_default(error: Exception) -> bool:
    """The default `failure_on`: any error but a healthy "no" or a fault of the client's own."""
    verdict = recognise(error)
    return verdict is None or verdict.outcome is FAILURE


def recognise(error: BaseException) -> Verdict | None:
    """What the table of libraries says of an error, whatever a breaker's settings are.

    That is a success for a healthy "no", a failure for a failing status or a broken connection,
    and ignored for a rejection or the client's own fault. It is None for an unknown error, and for
    a group with an unknown member and no known failure.
    """
    verdicts = [CLIENT_FAULT if _rejection_in(each) else _look_up(each) for each in _chains(error)]
    worst = max(verdicts, key=_severity)
    return None if None in verdicts and worst and worst.outcome is not FAILURE else worst


def came_from_dependency(error: BaseException) -> bool:
    """Whether the table of libraries knows an error as a failure or as a healthy "no".

    An adapter can ignore any other error, since all that it runs is the client's own code.
    """
    verdict = recognise(error)
    return verdict is not None and verdict.outcome is not IGNORED


def find_rejection(error: BaseException) -> RejectedError | None:
    """The rejection that an error is or was caused by, or None if there is none.

    SDKs wrap a rejection in an error of their own, and task groups wrap it in an exception group.
    A group counts only if all that it holds are rejections, and the first is returned.
    """
    if isinstance(error, RejectedError):
        return error
    found = [_rejection_in(chain) for chain in _chains(error)]
    return found[0] if all(found) else None


def selects(test: ErrorTest, error: BaseException) -> bool:
    """Whether a filter from `as_test` selects an error: in a group, every member of it.

    Classes are matched as those of `failure_on` are. A wrapped rejection is tried as itself too.
    """
    return all(
        _match(test, chain)[0] is FAILURE or ((found := _rejection_in(chain)) and test(found))
        for chain in _chains(error)
    )


def as_test(option: str, value: ErrorFilter) -> ErrorTest:
    """Check the value of an option that selects errors, and make a function of it."""
    if not isinstance(value, type | tuple | list):
        if not callable(value):
            raise TypeError(
                f"{option}={value!r} selects no errors; give an exception class, a tuple of them "
                "or a predicate"
            )
        checks.sync_function(option, value)
        return value
    kinds = (value,) if isinstance(value, type) else tuple(value)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise TypeError(f"{option}={value!r} holds {kind!r}; give only exception classes")
    return ClassFilter(kinds) if kinds else _NO_CLASSES


class ClassFilter(tuple[type[BaseException], ...]):
    """A filter that was given as exception classes."""

    def __call__(self, error: BaseException) -> bool:
        return isinstance(error, self)


_NO_CLASSES = ClassFilter()


# Taking an error apart


def _chains(error: BaseException) -> Iterable[Chain]:
    if not isinstance(error, BaseExceptionGroup) and _cause_of(error) is None:
        return ((error,),)  # This is the usual case, and it needs no generator.
    return islice(_extend((error,)), MAX_CHAINS)


def _extend(chain: Chain) -> Iterator[Chain]:
    last = chain[-1]
    if len(chain) == MAX_DEPTH:
        yield chain
    elif isinstance(last, BaseExceptionGroup):
        for member in last.exceptions:
            yield from _extend((*chain, member))
    elif (cause := _cause_of(last)) is None or id(cause) in map(id, chain):  # Causes can loop.
        yield chain
    else:
        yield from _extend((*chain, cause))


def _cause_of(error: BaseException) -> Exception | None:
    """The error that this one explicitly wraps. A cancellation is not a cause."""
    cause = error.__cause__
    if cause is None:
        # boto3's uploads and azure-core wrap an error without `raise ... from`.
        is_upload = type(error).__name__ == "S3UploadFailedError"
        cause = error.__context__ if is_upload else vars(error).get("inner_exception")
    return cause if isinstance(cause, Exception) else None


def _outermost(chain: Chain) -> BaseException:
    """The first error that is not a group."""
    for error in chain:
        if not isinstance(error, BaseExceptionGroup):
            break
    return error


def _rejection_in(chain: Chain) -> RejectedError | None:
    # No wrapper outranks a rejection. google-api-core, for one, turns ours into a 503.
    for error in chain:
        if isinstance(error, RejectedError):
            return error
    return None


# Judging one chain


def _judge_exception(
    chain: Chain,
    failure_on: ErrorTest,
    outcome: Outcome | None,
    is_too_short: Callable[[float], bool] | None,
    took: float,
) -> Verdict:
    if outcome is None and failure_on is not is_failure_by_default:
        outcome, chain = _match(failure_on, chain)
    known = _look_up(chain) or Verdict(FAILURE, _name(chain))
    limit = took if known.callers_timeout == UNSTATED else known.callers_timeout
    if outcome is None and is_too_short and limit and limit < _TINY_TIMEOUT and is_too_short(limit):
        outcome = IGNORED
    return known if outcome is None else Verdict(outcome, known.error_type, known.retry_after)


def _match(test: ErrorTest, chain: Chain) -> tuple[Outcome, Chain]:
    """A failure if `test` selects the chain, and the chain from the error that decided."""
    if not isinstance(test, ClassFilter):
        # A predicate has an answer for every error. If it were asked about causes too, then
        # `not isinstance(error, NotFound)` would select each `NotFound` that has a cause.
        return FAILURE if test(_outermost(chain)) else SUCCESS, chain
    for depth, error in enumerate(chain):
        if test(error):
            return FAILURE, chain[depth:]
        if (known := classify(error)) and known.outcome is not FAILURE:
            return known.outcome, chain[depth:]
    return SUCCESS, chain


def _look_up(chain: Chain) -> Verdict | None:
    """The verdict on the outermost error that the table knows."""
    for error in chain:
        if known := classify(error):
            error_type = known.error_type or error_type_of(error)
            return Verdict(known.outcome, error_type, known.retry_after, known.callers_timeout)
    return None


def _name(chain: Chain) -> str:
    """The class of the outermost error that says something of its own."""
    for error in chain:
        if not (isinstance(error, BaseExceptionGroup) or type(error).__name__ in _MERE_WRAPPERS):
            break
    return error_type_of(error)


def _judge_interruption(
    error: BaseException, ignore: ErrorTest, failure_on: ErrorTest
) -> Verdict | None:
    """For what is no `Exception`. Predicates do not expect those, so only classes select them."""
    if _lists_class_of(ignore, error):
        return Verdict(IGNORED, error_type_of(error))
    if _lists_class_of(failure_on, error):
        return Verdict(FAILURE, error_type_of(error))
    # Anything but these is how asyncio, trio and gevent cancel.
    is_exit = isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit)
    return Verdict(IGNORED, error_type_of(error)) if is_exit else None


def _lists_class_of(test: ErrorTest, error: BaseException) -> bool:
    kinds = test if isinstance(test, ClassFilter) else ()
    return any(kind is not BaseException and isinstance(error, kind) for kind in kinds)


def _severity(verdict: Verdict | None) -> tuple[int, float]:
    """Of a group's failures, the one that asks for the longest wait stands for the rest."""
    if verdict is None:
        return 1, 0.0
    return {IGNORED: 0, SUCCESS: 2}.get(verdict.outcome, 3), verdict.retry_after
