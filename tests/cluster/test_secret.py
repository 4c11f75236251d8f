from concurrent.futures import ThreadPoolExecutor

from baton.cluster.secret import Handshake, own_secret


def test_parts_that_start_together_get_one_private_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as threads:
        [secret] = set(threads.map(lambda _: own_secret(), range(8)))
    [path] = (tmp_path / "baton").iterdir()
    assert len(secret) == 64 and path.stat().st_mode & 0o077 == 0


def test_a_proof_holds_for_one_secret_side_node_and_challenge():
    answerer = Handshake("secret", "node")
    proof = Handshake("secret", "node").prove("caller", answerer.challenge())
    assert answerer.accepts("caller", proof)
    assert not answerer.accepts("answerer", proof)
    assert not Handshake("secret", "node").accepts("caller", proof)
    for caller in (Handshake("other", "node"), Handshake("secret", "another node")):
        assert not answerer.accepts("caller", caller.prove("caller", answerer.challenge()))
