"""The parts of the torchrun launcher that need no torchrun."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import regent
from regent._launch import handshake, keys
from regent._launch.launchers import on_torchrun
from regent._launch.launchers.torchrun_ranks import Leader, follow
from regent._rpc import zeromq

KEY = keys.new_key()


def agent_pid(address):
    client, answer = handshake.connect(
        address, zeromq.Key(KEY), {"ask": "describe"}, is_patient=True
    )
    client.close()
    return answer["pid"]


def test_outside_torchrun_the_error_gives_the_command(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match=r"RANK is not set\. Run: torchrun --nnodes"):
        regent.proc_mesh(dp=2, launcher="torchrun")


def test_torchruns_variables_leave_the_environment(monkeypatch):
    given = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "GROUP_RANK": "1"}
    given |= {"MASTER_ADDR": "head", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "job"}
    monkeypatch.setattr(os, "environ", given | {"PATH": "/bin"})
    assert on_torchrun._take_rank()[:3] == (2, 4, True)
    assert os.environ == {"PATH": "/bin"}


def test_a_jobs_key_depends_on_the_key_file_and_the_nonce():
    pairs = [(KEY, "a"), (KEY, "b"), (keys.new_key(), "a")]
    assert len({KEY, *(on_torchrun.job_key(*pair) for pair in pairs)}) == 4


def test_ranks_keep_their_agents_until_they_hear_the_status():
    leader = Leader(KEY, "127.0.0.1", ranks=3)
    with ThreadPoolExecutor() as pool:
        ranks = [
            pool.submit(follow, KEY, leader.address, *r) for r in [(1, None), (2, "127.0.0.1")]
        ]
        try:
            [address] = leader.agents(30)
            connection, answer = handshake.connect(address, zeromq.Key(KEY), {"ask": "describe"})
            os.kill(answer["pid"], signal.SIGKILL)
            assert connection.monitor.poll(30_000)
            connection.close()
            assert (successor := agent_pid(address)) != answer["pid"]
        finally:
            leader.end(7)
    assert [rank.result() for rank in ranks] == [7, 7]
    assert not os.path.exists(f"/proc/{successor}")


def test_a_rank_with_another_key_fails_and_is_named(capsys):
    leader = Leader(KEY, "127.0.0.1", ranks=2)
    assert follow(keys.new_key(), leader.address, 1, None) == 1
    assert "Is the key file the same" in capsys.readouterr().err
    with pytest.raises(TimeoutError, match=r"ranks \[1\] did not join"):
        leader.agents(0)
    leader.end(1)
    assert follow(KEY, leader.address, 1, None) == 1
