from tests.cluster.etcd_server import etcd_servers
from tests.e2e.calls import body, exact, generate
from tests.running import running_cluster


def test_serving_goes_on_through_an_outage_and_an_empty_restart(tiny_text_model, tmp_path):
    request = body(range(30), 5)
    with (
        etcd_servers(tmp_path) as [etcd],
        running_cluster(tiny_text_model, "--deterministic", "--no-restart", env={"BATON_ETCD": etcd.url}) as cluster,
    ):
        answer, pids = exact(generate(cluster, request)), {node["pid"] for node in cluster.nodes()}

        def still_serves():
            assert exact(generate(cluster, request)) == answer
            return pids <= {node["pid"] for node in cluster.nodes()}

        etcd.kill()
        cluster.wait_until(lambda: still_serves() and cluster.log().count("cannot use etcd") >= 4)
        etcd.start(empty=True)
        # Only a healed view can show a newcomer.
        cluster.start_part("prefill", "--deterministic")
        cluster.wait_until(lambda: still_serves() and [node["state"] for node in cluster.nodes()] == ["ready"] * 3)
