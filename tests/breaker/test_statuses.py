from tripwatch.breaker.statuses import is_http_failure


def test_overload_and_server_errors_are_failures_but_not_implemented_is_an_answer():
    failures = [status for status in range(100, 600) if is_http_failure(status)]
    assert failures == [429, 500, *range(502, 600)]
