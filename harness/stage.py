"""Runs a compose file without a container engine: each service's own command is a process.

Volumes are folders. As root, each service also has a network namespace, joined to just the networks that the
file gives it. Otherwise all share the loopback interface. Paths, host names and ports are changed to suit.
"""

import os
import re
import shutil
import subprocess
import time

import psutil
import yaml

from fedcip_common.flower.control import free_port
from fedcip_common.flower.environment import flower_environment
from harness.network import Network, can_isolate, ip, kill

PATIENCE = 600
PORTS = ("9092", "9093", "8700")


class Stage(Network):
    def __init__(self, compose_file, root):
        super().__init__()
        plan = yaml.safe_load(compose_file.read_text().replace("$$", "$"))
        self.services, self._networks, self.root = plan["services"], list(plan["networks"]), root
        self.isolated, self.processes, self.restarts = can_isolate(), {}, []
        self._ports = {port: port if self.isolated else str(free_port()) for port in PORTS}
        self._wanted = set()
        for name in plan["volumes"]:
            self.volume(name).mkdir(parents=True)

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.close()
            raise
        return self

    def _build(self):
        if self.isolated:
            switch = self.add_host("switch")
            for network in self._networks:
                ip("-n", switch, "link", "add", f"br-{network}", "up", "type", "bridge")
        for name in self.services:
            self._build_host(name)

    def volume(self, name):
        return self.root / "volumes" / name

    @property
    def clients(self):
        return [name for name in self.services if name.startswith("client-")]

    def up(self, *names):
        if not (self.volume("owner") / "owner").exists():
            self.run("provision", *self.services["provision"]["command"])
        for name in names or [each for each in self.services if each != "provision"]:
            self.start(name)

    def add_client(self, name, kit, *options):
        """One more host on the members' network, which is not restarted."""
        model = self.services["client-00"]
        shutil.move(kit, self.volume(name))
        command = [*model["command"], *map(str, options)]
        self.services[name] = model | {"volumes": [f"{name}:/kit"], "restart": "no", "command": command}
        self._build_host(name)
        self.start(name)

    def start(self, name):
        with (self.root / f"{name}.log").open("ab") as log:
            command, options = self._launch(name, self.services[name]["command"])
            self.processes[name] = psutil.Popen(command, stdout=log, stderr=log, **options)
        self._wanted.add(name)
        self.callback(kill, self.processes[name])

    def stop(self, name):
        self._wanted.discard(name)
        self.processes[name].terminate()
        self.processes[name].wait(PATIENCE)

    def run(self, name, *command, expect=0):
        """As `docker compose exec`. Returns all that the command printed."""
        command, options = self._launch(name, command)
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stdout + done.stderr

    def is_healthy(self, name):
        kind, *test = self.services[name]["healthcheck"]["test"]
        command, options = self._launch(name, ["sh", "-c", *test] if kind == "CMD-SHELL" else test)
        return not subprocess.run(command, capture_output=True, **options).returncode

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def part(self, name, word):
        """The process of a service whose command has this word, and not the supervisor that started it."""
        (found,) = (
            process
            for process in self.processes[name].children(recursive=True)
            if word in (line := " ".join(process.as_dict(["cmdline"])["cmdline"] or []))
            and "supervision.py" not in line
        )
        return found

    def set_cable(self, name, state):
        ip("-n", f"{self.prefix}switch", "link", "set", f"h{self._number(name)}members", state)

    def wait_for(self, what, condition, patience=PATIENCE):
        """Meanwhile, the restart policies apply."""
        deadline = time.monotonic() + patience
        while not (result := condition()):
            logs = "".join(f"\n--- {name}\n{self.log(name)[-1500:]}" for name in self.processes)
            assert time.monotonic() < deadline, f"Waited in vain for {what}.{logs}"
            for name in list(self._wanted):
                status, policy = self.processes[name].poll(), self.services[name]["restart"]
                if status is not None and (policy == "unless-stopped" or (status and policy == "on-failure")):
                    self.restarts.append(name)
                    self.start(name)
            time.sleep(0.25)
        return result

    def wait_for_exit(self, *names):
        """Their statuses. They are not restarted."""
        self._wanted -= set(names)
        self.wait_for(f"{names} to end", lambda: all(self.processes[n].poll() is not None for n in names))
        return [self.processes[name].returncode for name in names]

    def _launch(self, name, command):
        settings = self.services[name].get("environment")
        environment = {
            key: value for key, value in flower_environment().items() if not key.lower().endswith("_proxy")
        }
        environment |= {"HOME": str(self._host(name)), "OMP_NUM_THREADS": "1"}
        if isinstance(settings, dict):
            environment |= {key: self._translate(name, value) for key, value in settings.items()}
        enter = self.on(name) if self.isolated else []
        words = [self._translate(name, str(word)) for word in command]
        return enter + words, {"env": environment, "cwd": self._host(name), "stdin": subprocess.DEVNULL}

    def _translate(self, name, text):
        def address(match):
            if not self.isolated:
                return "127.0.0.1"
            theirs = self.services[match[0]]["networks"]
            shared = [network for network in theirs if network in self.services[name]["networks"]]
            return self._address(match[0], (shared or theirs)[0])

        if text == "10001":
            return str(os.getuid())
        text = re.sub(r"\b(proxy|server)(?=:\d)", address, text)
        text = re.sub(rf"\b({'|'.join(PORTS)})\b", lambda match: self._ports[match[0]], text)
        return re.sub(r"(?<![\w/.])/(kits?|federation|handover|mnt)\b", rf"{self._host(name)}/\1", text)

    def _build_host(self, name):
        for mount in self.services[name]["volumes"]:
            if isinstance(mount, str):
                mount = {"source": self.volume(mount.split(":")[0]), "target": mount.split(":")[1]}
            link = self._host(name) / mount["target"].lstrip("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(mount["source"])
        if self.isolated:
            host, switch = self.add_host(name), f"{self.prefix}switch"
            for network in self.services[name].get("networks", []):
                plug, card = f"h{self._number(name)}{network}", f"to-{network}"
                ip("-n", switch, "link", "add", plug, "type", "veth", "peer", "name", card, "netns", host)
                ip("-n", switch, "link", "set", plug, "master", f"br-{network}", "up")
                ip("-n", host, "address", "add", f"{self._address(name, network)}/24", "dev", card)
                ip("-n", host, "link", "set", card, "up")

    def _host(self, name):
        return self.root / "hosts" / name

    def _number(self, name):
        return list(self.services).index(name) + 1

    def _address(self, name, network):
        return f"10.77.{self._networks.index(network)}.{self._number(name)}"
