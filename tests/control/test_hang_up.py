from tests.support import run_python


def test_an_asker_that_hangs_up_causes_no_warning():
    done = run_python("""
        import threading
        from tripwatch.control import sockets
        from tripwatch.control.agent import start_agent

        has_gone, has_tried = threading.Event(), threading.Event()

        def slow(connection):
            has_gone.wait()
            try:
                connection.sendall(b" ")
            finally:
                has_tried.set()

        agent = start_agent("shop")
        agent.handlers["slow"] = slow
        sockets.send(agent.path, "slow").close()
        has_gone.set()
        assert has_tried.wait(20)
        [reply] = sockets.ask([agent.path], "status", timeout=20)
        assert reply.message is not None
    """)
    assert done.stderr == ""
