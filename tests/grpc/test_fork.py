from tests.support import run_python


def test_a_child_that_drops_the_parents_stream_leaves_it_alone():
    run_python("""
        import os
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        import tripwatch.grpc
        from tripwatch.demo.inventory_pb2 import Item
        from tripwatch.demo.service import Inventory, InventoryStub

        breaker = tripwatch.CircuitBreaker("b")
        with Inventory(time_scale=0).serving() as target:
            stub = InventoryStub(tripwatch.grpc.insecure_channel(target, breaker))
            stream = stub.WatchStock(Item())
            next(stream)
            if (child := os.fork()) == 0:
                stream._rpc.cancel = lambda: os._exit(1)
                del stream
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            assert len(list(stream)) == 2
    """)
