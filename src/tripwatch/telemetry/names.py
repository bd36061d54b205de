"""The name of every span, instrument, attribute and log event that tripwatch emits."""

SCOPE = "tripwatch"
PREFIX = "circuit_breaker."

# Log events. A span's name is the event, a space and the breaker's name.
CALL_EVENT = "circuit_breaker.call"
STATE_CHANGE_EVENT = "circuit_breaker.state_change"
STORE_EVENT = "circuit_breaker.store"
FAULT_EVENT = "circuit_breaker.fault"

# Attributes, which are also the keys of log records.
NAME = "circuit_breaker.name"
STATE = "circuit_breaker.state"
PREVIOUS_STATE = "circuit_breaker.previous_state"
OUTCOME = "circuit_breaker.outcome"
REASON = "circuit_breaker.reason"
MODE = "circuit_breaker.mode"
SOURCE = "circuit_breaker.source"
DURATION = "circuit_breaker.duration"
WAIT = "circuit_breaker.wait"
REJECTED_CALLS = "circuit_breaker.rejected_calls"
WOULD_REJECT = "circuit_breaker.would_reject"
STORE_CONNECTED = "circuit_breaker.store.connected"
ERROR_TYPE = "error.type"
ERROR_MESSAGE = "exception.message"
FUNCTION = "code.function.name"

# Instruments.
CALLS = "circuit_breaker.calls"
CALL_DURATION = "circuit_breaker.call.duration"
STATUS = "circuit_breaker.status"
MODE_STATUS = "circuit_breaker.mode.status"
TRANSITIONS = "circuit_breaker.transitions"
LAST_OPENED = "circuit_breaker.last_opened"
PRESSURE = "circuit_breaker.pressure.ratio"
ACTIVE_CALLS = "circuit_breaker.active_calls"
ADMITTED = "circuit_breaker.admitted.ratio"
SHADOW_REJECTIONS = "circuit_breaker.shadow_rejections"
