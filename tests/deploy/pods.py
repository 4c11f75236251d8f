"""Stands in for a kubelet: runs a pod's own command as its user, on a host and a read-only root of its own.

This machine's programs stand in for the image.
"""

import base64
import ipaddress
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from tests.deploy.chart import ROOT, program

LISTENING = "0A"


class Pod:
    """`objects` holds its ConfigMaps and Secrets, `claims` its claims' folders, and `hosts` the text of /etc/hosts."""

    def __init__(self, name, template, network, place, folder, objects, claims, hosts):
        self.name = name
        self.template = template
        self.ip = network.hosts[place]
        self.folder = folder
        self.process = None
        (self.container,) = template["spec"]["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container.get("ports", [])}
        self._network, self._place, self._objects, self._claims = network, place, objects, claims
        self._user = template["spec"]["securityContext"]["runAsUser"]
        self._http = httpx.Client(trust_env=False, verify=False, headers={"connection": "close"})
        folder.mkdir()
        (folder / "hosts").write_text(hosts)

    def start(self):
        env = {each["name"]: self._value(each) for each in self.container.get("env", [])}
        words = self.container["command"] + self.container["args"]
        argv = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words]
        programs = {Path(program(name)).resolve().parent for name in ("etcd", "prometheus")}
        path = os.pathsep.join(map(str, [Path(sys.executable).parent, *programs, "/usr/bin", "/usr/sbin"]))
        rights = f"--reuid={self._user} --regid={self._user} --clear-groups --no-new-privs --pdeathsig=KILL".split()
        script = [*self._mounts(programs), ["exec", "chroot", "root", "setpriv", *rights, *argv]]
        with self._network.inside(self._place), (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                ["unshare", "--mount", "sh", "-ec", "\n".join(shlex.join(map(str, line)) for line in script)],
                env={"PATH": path, "PYTHONPATH": str(ROOT / "src"), **env},
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self):
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def passes(self, kind):
        """Runs the startup, readiness or liveness probe once."""
        assert self.process.poll() is None, f"{self.name} has ended:\n{self.log()}"
        probe = self.container[f"{kind}Probe"]
        with suppress(OSError, httpx.TransportError):
            if get := probe.get("httpGet"):
                url = f"http://{self.ip}:{self.ports[get['port']]}{get['path']}"
                return self._http.get(url, timeout=probe.get("timeoutSeconds", 1)).is_success
            socket.create_connection((self.ip, self.ports[probe["tcpSocket"]["port"]]), 1).close()
            return True
        return False

    def sockets(self):
        """The ports that it listens on, and the (address, port) that it has lately connected to."""
        tables = (Path(f"/proc/{self.process.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables for line in table.splitlines()[1:]]
        listening = {_address(row[1])[1] for row in rows if row[3] == LISTENING}
        return listening, {_address(row[2]) for row in rows if _address(row[1])[1] not in listening}

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        if field := variable["valueFrom"].get("fieldRef"):
            return {"status.podIP": self.ip, "metadata.name": self.name}[field["fieldPath"]]
        key = variable["valueFrom"]["secretKeyRef"]
        return secret_data(self._objects, key["name"])[key["key"]]

    def _mounts(self, programs):
        """The commands that make ./root, which only this pod's mount namespace sees."""
        assert self.container["securityContext"]["readOnlyRootFilesystem"]
        system = [Path(each) for each in ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc") if Path(each).exists()]
        image = sorted({*system, ROOT, Path(sys.prefix), Path(sys.base_prefix), *programs})
        volumes = {volume["name"]: volume for volume in self.template["spec"]["volumes"]}
        yield ["mkdir", "-p", "root"]
        yield ["mount", "-t", "tmpfs", "-o", "mode=755", "none", "root"]
        binds = [("--rbind", path, path) for path in ("/dev", "/proc", "/sys")]
        for mount in self.container["volumeMounts"]:
            binds.append(("--bind", self._volume(volumes[mount["name"]]), mount["mountPath"]))
        binds += [("-rB", path, path) for path in image]
        for how, source, target in binds:
            yield ["mount", "--mkdir", how, source, f"root{target}"]
        yield ["mount", "--bind", "hosts", "root/etc/hosts"]
        yield ["mount", "-o", "remount,ro", "root"]

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            folder = self._claims[claim["claimName"]]
        else:
            folder = self.folder / volume["name"]
        folder.mkdir(exist_ok=True)
        if "configMap" in volume:
            files = self._objects["ConfigMap", volume["configMap"]["name"]]["data"]
        elif "secret" in volume:
            files = secret_data(self._objects, volume["secret"]["secretName"])
            files = {item["path"]: files[item["key"]] for item in volume["secret"].get("items", [])} or files
        else:
            files = {}
            for path in (folder, *folder.rglob("*")):
                os.chown(path, self._user, self._user)
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder


def secret_data(objects, name):
    secret = objects["Secret", name]
    return secret.get("stringData") or {key: base64.b64decode(text).decode() for key, text in secret["data"].items()}


def _address(text):
    """As /proc/net spells it. The network is IPv4, which is the last word of a mapped address too."""
    host, port = text.split(":")
    return str(ipaddress.ip_address(bytes.fromhex(host[-8:])[::-1])), int(port, 16)
