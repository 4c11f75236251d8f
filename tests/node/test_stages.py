from baton.node.stages import stages_of
from baton.proto.node_pb2 import JobRecord


def test_each_node_of_a_hand_off_has_its_own_stages_and_only_those_that_it_reached():
    times = {"arrived": 10, "admitted": 11, "started": 13, "first_token": 17, "ended": 25}
    assert dict(stages_of(JobRecord(for_peer=True, **times))) == {"queue": 1, "fetch": 2, "prefill": 4}
    remote = JobRecord(remote=True, transfer_s=0.5, **times | {"started": 11})
    assert dict(stages_of(remote)) == {"reservation": 1, "transfer": 0.5}
    assert dict(stages_of(JobRecord(arrived=10, admitted=11, ended=12))) == {"queue": 1}
    assert not list(stages_of(JobRecord(arrived=10, ended=12)))
