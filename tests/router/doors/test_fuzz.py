from tests.router.doors.fuzz import fuzz
from tests.support.threaded import ThreadedCluster


def test_no_request_breaks_a_door_or_leaves_anything_behind():
    with ThreadedCluster(max_model_len=512) as cluster:
        fuzz(cluster.http_port, cluster.grpc_address, 2000)
        cluster.wait_until_clean()
