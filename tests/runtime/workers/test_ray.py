"""Parties on real Ray clusters, one each, in a namespace with loopback alone.

Every cluster has a token, and party 0's has TLS too.
"""

import csv
import os
import signal

import numpy as np
import pytest
import safetensors.numpy
import yaml
from support.clusters import Cluster, Island, obstacle, tls
from support.processes import COMMAND, Study, alive, finish, read_until, wait_until

pytestmark = pytest.mark.slow
TRAIN = {"epochs": 10, "batch_size": 64, "learning_rate": 0.01, "checkpoint_every": 4}


@pytest.fixture(scope="module")
def island():
    if reason := obstacle():
        pytest.skip(reason)
    with Island() as island:
        yield island


@pytest.fixture(scope="module")
def clusters(island, tmp_path_factory):
    secure = tls(tmp_path_factory.mktemp("tls"), [f"127.0.1.{at}" for at in range(1, 9)])
    return [Cluster(island, n, 2, secure if n == 1 else None) for n in (1, 2, 3)]


class OnRay(Study):
    """The study that `init` writes, with two workers, and party n on cluster n."""

    def __init__(self, folder, island, clusters, *setup):
        super().__init__(folder, *setup)
        self.island, self.clusters = island, list(clusters)
        roster = self.read("party0.yaml")["parties"]
        roster = [x | {"lane_hosts": [f"127.0.{x['id'] + 1}.0/24"]} for x in roster]
        self.edit_parties(parties=roster, timeout=120)
        self.edit("job.yaml", workers=2, train=TRAIN)
        for party, cluster in enumerate(clusters):
            self.use(party, cluster)

    def read(self, name):
        return yaml.safe_load((self.folder / name).read_text())

    def use(self, party, cluster):
        self.clusters[party] = cluster
        self.edit(f"party{party}.yaml", cluster={"ray": cluster.address})

    def start(self, *arguments, env=None, before=()):
        process = self.island.start([*before, *COMMAND, *arguments], self.folder, env)
        self.callback(process.kill)
        return process

    def party(self, party, command="party", env=None, before=()):
        env = self.clusters[party].env | (env or {})
        return self.start(command, "--id", party, env=env, before=before)

    def succeed(self, processes):
        ended = list(map(finish, processes))
        assert [(each.status, each.err) for each in ended] == [(0, "")] * len(ended), ended
        self.await_no_actors()
        return [each.out for each in ended]

    def alone(self):
        """Run the job with one worker."""
        self.edit("job.yaml", workers=1)
        self.succeed([self.start("local")])
        self.edit("job.yaml", workers=2)

    def await_no_actors(self):
        wait_until(lambda: not any(cluster.actors() for cluster in self.clusters))

    def await_checkpoint(self, processes):
        def begun():
            assert all(each.poll() is None for each in processes), list(map(finish, processes))
            return all(any(self.output(n).glob("checkpoints/*/*.shares")) for n in range(3))

        wait_until(begun)

    def trained(self):
        tensors = safetensors.numpy.load_file(self.output(0) / "model.safetensors")
        return np.append(tensors["weight"], tensors["bias"]), self.report(0)["metrics"]

    def predictions(self):
        with (self.output(0) / "predictions.csv").open() as file:
            return list(csv.reader(file))[1:]


@pytest.fixture
def study(tmp_path, island, clusters):
    with OnRay(tmp_path, island, clusters) as study:
        yield study
    study.await_no_actors()


@pytest.fixture(scope="module")
def single(tmp_path_factory, island, clusters):
    """The study, as one worker has trained it."""
    with OnRay(tmp_path_factory.mktemp("single"), island, clusters) as study:
        study.alone()
    return study


def assert_trained_as(study, single):
    (weights, metrics), (expected, theirs) = study.trained(), single.trained()
    assert metrics["accuracy"] > 0.9
    assert metrics["accuracy"] == pytest.approx(theirs["accuracy"], abs=0.01)
    assert metrics["loss"] == pytest.approx(theirs["loss"], abs=0.002)
    assert np.allclose(weights, expected, rtol=0.05, atol=0.01)


def test_training_reaches_a_single_workers_accuracy(study, single):
    study.edit_parties(lane_ports="9200-9201")
    for out in study.succeed(study.parties()):
        assert "ray" not in out.lower().replace(str(study.folder).lower(), "")
    assert_trained_as(study, single)
    for party in range(3):
        report = study.report(party)
        assert (report["attempts"], len(report["lanes"])) == (1, 2)
        assert all(worker["bytes_sent"] > 100_000 for worker in report["lanes"])


def test_predictions_equal_a_single_workers_in_order(study, single):
    for party in range(3):
        table = (study.read(f"party{party}.yaml").get("inputs") or {}).get("train")
        inputs = {"model": str(single.output(party) / "model.shares")}
        study.edit(f"party{party}.yaml", inputs=inputs | ({"predict": table} if table else {}))
    job = {"model": {"kind": "trained"}, "reveal": {"predictions": [0]}, "train": None}
    data = study.read("job.yaml")["data"]
    del data["holdout"]
    study.edit("job.yaml", task="predict", data=data, **job)
    study.alone()
    expected = study.predictions()
    study.succeed(study.parties())
    rows = study.predictions()
    assert len(rows) > 500
    assert [row[:2] for row in rows] == [row[:2] for row in expected]
    numbers = [[[float(x or -1) for x in row[2:]] for row in each] for each in (rows, expected)]
    assert np.allclose(*numbers, rtol=0, atol=0.001)
    assert all(worker["bytes_sent"] > 10_000 for worker in study.report(1)["lanes"])


def test_a_store_that_actors_made_serves_actors(tmp_path, island, clusters, single):
    with OnRay(tmp_path, island, clusters, "additive", 2, "dealer") as study:
        study.succeed([study.party(party, "offline") for party in range(3)])
        study.succeed([study.party(party) for party in range(2)])  # with no dealer
        assert_trained_as(study, single)


@pytest.mark.parametrize("victim", ["actor", "node"])
def test_killing_loses_nothing(study, single, victim):
    cluster = study.clusters[0]
    node = cluster.add(1)
    study.callback(node.kill)
    study.await_checkpoint(parties := study.parties())
    (actor,) = node.actors()  # and the other worker is on the head node
    node.kill() if victim == "node" else os.kill(actor, signal.SIGKILL)
    outs = study.succeed(parties)
    assert all("of party 0 (clinic) was lost" in out for out in outs), outs
    assert_trained_as(study, single)
    for party in range(3):
        # Ray may place a new actor on a node before it has found the node dead.
        assert study.report(party)["attempts"] in ((2, 3) if victim == "node" else (2,))
        assert study.report(party)["resumed_from"] >= TRAIN["checkpoint_every"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_actors_end_with_their_party(study, number, status):
    study.edit("job.yaml", train=TRAIN | {"epochs": 1000})
    study.await_checkpoint(parties := study.parties())
    actors = [pid for cluster in study.clusters for pid in cluster.actors()]
    assert len(actors) == 6
    parties[0].send_signal(number)
    assert [finish(party).status for party in parties] == [status, 3, 3]
    wait_until(lambda: not any(map(alive, actors)))


def test_a_lost_head_node_ends_the_party_with_its_own_message(study, island):
    """The model is so large that its shares go through the object store."""
    study.use(2, cluster := Cluster(island, 5, 2))
    model = {"kind": "network", "layers": [{"linear": 2000}, {"linear": 1}]}
    study.edit("job.yaml", model=model, train=TRAIN | {"epochs": 1000})
    roster = study.read("party0.yaml")["parties"]
    study.edit_parties(parties=[x | {"lane_hosts": ["127.0.0.0/16"]} for x in roster])
    study.await_checkpoint(parties := study.parties())
    cluster.head.kill()
    *others, last = map(finish, parties)
    last.failed_with(2, f"no Ray cluster answers at {cluster.address}")
    assert [each.status for each in others] == [3, 3]


def test_a_worker_outside_worker_hosts_is_not_dialled(study):
    roster = study.read("party0.yaml")["parties"]
    del roster[1]["lane_hosts"]
    study.edit("party0.yaml", parties=roster)
    first, *others = map(finish, study.parties())
    first.failed_with(2, "party 1 (lab) has a worker at 127.0.2.1", "lane_hosts")
    assert [each.status for each in others] == [3, 3]


def test_two_parties_on_one_cluster_are_refused(study):
    study.use(2, study.clusters[0])
    first = study.party(0)
    wait_until(study.clusters[0].actors)
    finish(study.party(2)).failed_with(2, "party 0 (clinic) uses the Ray cluster", "of its own")
    assert finish(first).status == 3


def test_too_few_cpus_are_waited_for_and_then_refused(study):
    study.edit("party0.yaml", threads=3, timeout=25)
    ended = list(map(finish, study.parties()))
    assert "too few for 2 workers of 3 CPUs each. Waiting up to 25 s" in ended[0].out
    ended[0].failed_with(2, "did not start 2 workers of 3 CPUs each within 25 s")
    assert [each.status for each in ended[1:]] == [3, 3]


def test_a_node_that_comes_late_is_used(study, single):
    study.edit("party0.yaml", threads=2)
    parties = study.parties()
    read_until(parties[0], "too few for 2 workers of 2 CPUs each")
    study.callback(study.clusters[0].add(2).kill)
    study.succeed(parties)
    assert_trained_as(study, single)


def on_start(folder, source):
    """An environment in which Python begins with these lines."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join([str(folder / "site"), os.getenv("PYTHONPATH", "")])}


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("import sys; sys.modules['mpcnet'] = None", "cannot load mpcnet (ModuleNotFoundError"),
        ("from mpcnet import version; version.VERSION = '0.0.1'", "127.0.4.1 has mpcnet 0.0.1"),
    ],
    ids=["missing", "older"],
)
def test_a_node_with_another_mpcnet_is_named(study, island, source, phrase):
    cluster = Cluster(island, 4, 2, on_start(study.folder, source))
    study.callback(cluster.head.kill)
    del cluster.env["PYTHONPATH"]
    study.use(0, cluster)
    study.edit("party1.yaml", cluster=None)
    study.edit("party2.yaml", cluster=None)
    first, *others = map(finish, study.parties())
    first.failed_with(2, phrase, "every node")
    assert [each.status for each in others] == [3, 3]


@pytest.mark.parametrize("fault", ["token", "tls", "version", "outside"])
def test_a_cluster_that_cannot_be_used_is_explained(study, fault):
    older = on_start(study.folder, "import ray; ray.__version__ = '2.0.0'")
    apart = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]  # it sees no raylet
    options, phrase = {
        "token": ({"env": {"RAY_AUTH_TOKEN": "hunter2"}}, "authentication failed"),
        "tls": ({"env": {"RAY_USE_TLS": "0"}}, "RAY_USE_TLS"),
        "version": ({"env": older}, "and this party Ray 2.0.0 on Python 3."),
        "outside": ({"before": apart}, "is not one of its nodes"),
    }[fault]
    ended = finish(study.party(0, **options))
    ended.failed_with(2, "cannot use the Ray cluster at 127.0.1.1:6001", phrase)
    assert "hunter2" not in ended.out + ended.err
