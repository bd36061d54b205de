"""`gunicorn -k gevent --preload` imports the application, forks, and only then patches."""

from tests.support import run_python


def test_a_queue_works_when_gevent_patches_after_the_import_and_a_fork(address, queue):
    program = """
        import os, signal, sys, time
        from tripwatch import CircuitBreaker, fallback
        from tripwatch.fallbacks import Defer, LastGood, RabbitMQQueue, SQLiteQueue

        kind = RabbitMQQueue if sys.argv[1].startswith("amqp:") else SQLiteQueue
        queue, breaker, sent = kind(sys.argv[1], name=sys.argv[2]), CircuitBreaker("b"), []
        send = fallback(Defer(queue, name="send"))(breaker(sent.append))
        double = fallback(LastGood(shared=True))(breaker(lambda n: time.sleep(0.001) or 2 * n))
        queue.depth()
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

        signal.alarm(60)
        import gevent.monkey
        gevent.monkey.patch_all()

        def at_once(function):
            jobs = [gevent.spawn(function, n) for n in range(20)]
            return [job.get() for job in jobs]

        doubles = at_once(double)
        breaker.force_open()
        assert at_once(double) == doubles
        assert len({receipt.id for receipt in at_once(send)}) == 20
        queue.close(), breaker.reset()
        with queue.worker(rate=None, interval=0.01):
            while queue.depth().waiting:
                gevent.sleep(0.01)
        print(sorted(sent) == list(range(20)), flush=True)
        os._exit(0)
    """
    assert run_python(program, address, queue.name).stdout == "True\n"
