"""The name of every span, instrument, attribute and log event of fallbacks and queues."""

# Log events. A span's name is the event, a space and the breaker's name.
FALLBACK_EVENT = "circuit_breaker.fallback"
UNCACHED_EVENT = "circuit_breaker.fallback.uncached"
REPLAY_EVENT = "circuit_breaker.replay"

# Attributes, which are also the keys of log records.
HANDLER = "circuit_breaker.fallback.handler"
OUTCOME = "circuit_breaker.fallback.outcome"
CAUSE = "circuit_breaker.fallback.cause"
ANSWER_AGE = "circuit_breaker.fallback.age"
QUEUE_NAME = "circuit_breaker.queue.name"
QUEUE_STATE = "circuit_breaker.queue.state"
CALL_ID = "circuit_breaker.queue.call_id"
REPLAY_OUTCOME = "circuit_breaker.replay.outcome"

# Values of OUTCOME.
ANSWERED = "answered"
PASSED = "passed"
FAILED = "failed"

# Values of QUEUE_STATE.
WAITING = "waiting"
SET_ASIDE = "set_aside"

# Instruments.
FALLBACKS = "circuit_breaker.fallbacks"
QUEUE_DEPTH = "circuit_breaker.queue.depth"
QUEUE_AGE = "circuit_breaker.queue.age"
