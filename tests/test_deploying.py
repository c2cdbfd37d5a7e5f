"""The pages on deploying and operating a party, followed word for word."""

import configparser
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.hosts import NAMES, Host, Internet
from support.processes import finish, mpcnet, read_until, started
from support.resuming import Small

from mpcnet.net import identity
from mpcnet.runtime.processes import reserved_ports
from mpcnet.runtime.template import write_study

ROOT = Path(__file__).parents[1]
PAGES = "docs/getting-started/real-hosts.md", "docs/how-to/operating.md"
PAGE = "".join((ROOT / name).read_text("utf-8") for name in PAGES)
STEPS = {
    section.split("\n")[0]: blocks
    for section in PAGE.split("\n## ")
    if (blocks := re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
}
FINGERPRINT = re.compile(r"(?:[0-9A-F]{2}:){31}[0-9A-F]{2}")


def succeed(processes):
    ended = list(map(finish, processes))
    assert [(each.status, each.err) for each in ended] == [(0, "")] * len(ended), ended
    return [each.out for each in ended]


class Operators:
    """Three people with the page. `shell(party, script)` starts what one of them types."""

    def __init__(self, homes, shell):
        self.homes, self.shell = homes, shell

    def begin(self, block):
        who = re.match(r"# (\w+)\n", block)[1]  # and so never a block for root
        typing = [party for party, name in enumerate(NAMES) if who in (name, "everyone")]
        assert typing
        return [self.shell(party, f"ID={party}\n{block}") for party in typing]

    def follow(self, section):
        return [out for block in STEPS[section] for out in succeed(self.begin(block))]

    def send_certificate(self, party):
        name = f"certs/party{party}.pem"
        for home in set(self.homes) - {self.homes[party]}:
            shutil.copy(self.homes[party] / name, home / name)

    def prepare(self):
        keygen, confirm = STEPS["Exchange certificates"]
        made = FINGERPRINT.findall("".join(succeed(self.begin(keygen))))
        for party in range(3):
            self.send_certificate(party)
        assert [FINGERPRINT.findall(out) for out in succeed(self.begin(confirm))] == [made] * 3
        self.follow("Write the files")

    def check(self):
        outs = self.follow("Check")
        assert [out.count("bit/s to it") for out in outs] == [2] * 3
        return outs

    def reports(self):
        for party, home in enumerate(self.homes):
            assert (home / "out/model.shares").exists()
            assert (home / "out/model.safetensors").exists() == (party == 0)
        reports = [json.loads((home / "out/report.json").read_text()) for home in self.homes]
        assert reports[0]["metrics"]["accuracy"] > 0.9
        return reports


def test_the_tests_know_every_step():
    assert list(STEPS) == [
        "Install",
        "Exchange certificates",
        "Write the files",
        "Check",
        "Run",
        "Run under systemd",
        "Renew a certificate",
    ]


def test_on_loopback_with_no_root(tmp_path):
    """Only the addresses differ from the page, and the command is this one."""
    homes = [tmp_path / name for name in NAMES]
    for home in homes:
        write_study(home / "mpcnet-demo", None, "replicated", None)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def shell(party, script):
        for name, port in zip(NAMES, ports, strict=True):
            script = script.replace(f"{name}.example.org:9100", f"localhost:{port}")
        script = script.replace("[::]:9100", f"127.0.0.1:{ports[party]}")
        assert "example.org" not in script
        script = re.sub(r"^mpcnet ", "exec mpcnet ", script, flags=re.MULTILINE)
        command = ["sh", "-ec", script]
        return stack.enter_context(started(command, homes[party], env=env))

    with reserved_ports(3) as ports, contextlib.ExitStack() as stack:
        operators = Operators(homes, shell)
        operators.prepare()
        operators.check()
        operators.follow("Run")
        operators.reports()
        (renewed,) = FINGERPRINT.findall(*operators.follow("Renew a certificate"))
        operators.send_certificate(1)
        assert renewed in succeed(operators.begin(STEPS["Exchange certificates"][1]))[0]


def renew(study):
    paths = [study.folder / f"certs/party1.{ending}" for ending in ("key", "pem")]
    for path in paths:
        path.rename(study.folder / f"old{path.suffix}")
    identity.generate(1, *paths)


@pytest.mark.slow
def test_a_renewal_ends_checkpoints_and_keeps_the_model(tmp_path):
    study = Small(tmp_path)
    study.train(epochs=1)
    study.crash(4)
    renew(study)
    assert study.finish()["resumed_from"] is None
    assert "certificates" in study.said(0)
    renew(study)
    study.predict([0])
    assert study.finish()["task"] == "predict"


@pytest.mark.slow
def test_a_renewal_keeps_commitments_and_receipts(tmp_path):
    def status(*arguments):
        return mpcnet(*arguments, cwd=tmp_path).status

    study = Small(tmp_path)
    study.edit("job.yaml", commit=True)
    digest = mpcnet("commit", "--id", 1, cwd=tmp_path).out.split()[-1]
    study.finish()
    renew(study)
    verify = "verify", "out/party0/receipt.json", "--roster", "party0.yaml"
    assert (status(*verify[:2]), status(*verify)) == (0, 4)
    assert mpcnet("commit", "--id", 1, cwd=tmp_path).out.split()[-1] == digest
    assert status("verify", "out/party1/commitments/train.json", *verify[2:]) == 0
    study.predict([0])
    study.finish()
    assert (status(*verify), status(*verify, "--roster", "old.pem")) == (4, 0)


@pytest.mark.slow
def test_each_party_in_a_network_namespace(tmp_path):
    """Needs root, iproute2, nftables, systemd's tools, python3-venv and an index of packages.

    The hosts are copies of one installation of the last commit. No systemd runs in them, so the
    unit is enabled and verified, and its command is run by hand.
    """
    checkout = tmp_path / "checkout"
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout], check=True)
    with contextlib.ExitStack() as building:
        image = Host(building, tmp_path / "image")
        installing = image.start(f"cd {shlex.quote(str(checkout))}\n{STEPS['Install'][0]}")
        out, err = installing.communicate(timeout=1800)
        assert installing.returncode == 0, out + err
        with image.path("/etc/hosts").open("a") as file:
            file.writelines(f"{address} {name}.example.org\n" for name, address in NAMES.items())

    with Internet() as internet:
        hosts = [
            Host(internet, tmp_path / name, image, network)
            for name, network in zip(NAMES, internet.networks, strict=True)
        ]
        homes = [host.path("/srv/mpcnet") for host in hosts]
        operators = Operators(homes, lambda party, script: hosts[party].start(script, "mpcnet"))
        operators.prepare()
        internet.limit(1, 20)
        checked = operators.check()
        print(*re.findall(".*round trip.*", "".join(checked)), sep="\n")
        assert 10 < float(re.search(r"lab\): round.* (\S+) Mbit/s to it", checked[0])[1]) < 22
        operators.follow("Run")
        unbroken = operators.reports()

        internet.limit(1, 2)  # so that no machine ends the run before its first line of progress
        running = operators.begin(*STEPS["Run"])
        step = re.search(r"step (\d+) of (\d+)", read_until(running[0], "training: step"))
        assert int(step[1]) < int(step[2])
        with internet.partition(1):
            internet.limit(1, 20)
            time.sleep(20)
        outs = succeed(running)
        print(step[0], *outs, sep="\n")
        assert "waiting for party 1 (lab)" in outs[0]
        for cut, whole in zip(operators.reports(), unbroken, strict=True):
            print(*({key: r[key] for key in ("seconds", "bytes_sent")} for r in (whole, cut)))
            assert cut["seconds"] > 20
            for key in ("steps", "rounds", "bytes_sent", "rows", "revealed", "resumed_from"):
                assert cut[key] == whole[key], key
            assert cut.get("metrics", {}) == pytest.approx(whole.get("metrics", {}), abs=0.01)

        operators.follow("Renew a certificate")
        operators.send_certificate(1)
        operators.check()

        (block,) = STEPS["Run under systemd"]
        services = []
        for party, host in enumerate(hosts):
            enabled = finish(host.start(f"ID={party}\n{block.replace(' --now', '')}"))
            assert enabled.status == 0, enabled
            assert succeed([host.start(f"systemd-analyze verify mpcnet@{party}.service")]) == [""]
            unit = configparser.ConfigParser(interpolation=None)
            unit.read(host.path("/etc/systemd/system/mpcnet@.service"))
            service = unit["Service"]
            command = service["ExecStart"].replace("%i", str(party))
            script = f"cd {service['WorkingDirectory']}\n{command}"
            services.append(host.start(script, service["User"]))
        for out in succeed(services):
            assert [json.loads(line)["event"] for line in out.splitlines()][-1] == "done"
        operators.reports()
