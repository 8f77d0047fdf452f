"""Killed processes, and rsockets. tools/verbs/test runs this."""

import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from test_memory import build
from test_run import UNPRIVILEGED, Programs, run, start

LOCAL = f"{UNPRIVILEGED} softroce run --"
RPING_PORT, RSTREAM_PORT = "/port/1061c06", "/port/1061d2f"


class Killed(Programs):
    def await_condition(self, is_true: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while not is_true():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def check(self, prefixes: list[str], address: str, kill: Callable[[int, int], None]) -> None:
        """Kills the server in the middle of the pings, and in a second run the client."""
        for victim in [0, 1]:
            with self.subTest(prefixes[0], victim=victim), tempfile.NamedTemporaryFile() as log:
                server = self.serve(f"{prefixes[0]} rping -s -a {address}", RPING_PORT, start_new_session=True)
                line = f"{prefixes[1]} rping -c -a {address} -v"
                client = start(line, stdout=log, start_new_session=True)
                self.addCleanup(client.kill)
                self.await_condition(lambda: b"ping data" in Path(log.name).read_bytes())
                kill([server, client][victim].pid, signal.SIGKILL)
                client.wait(60)
                outputs = [server.communicate(timeout=60)[0], Path(log.name).read_bytes()]
                self.assertIn(b"DISCONNECT EVENT", outputs[1 - victim])

    def test_a_peer_on_this_host_is_disconnected_even_if_softroce_run_is_killed_too(self) -> None:
        for prefix in [LOCAL, "softroce run --iface near --", f"{UNPRIVILEGED} softroce run --iface near --"]:
            self.check([prefix, prefix], "198.18.0.1", os.killpg)

    def test_a_peer_on_another_host_is_disconnected(self) -> None:
        host = self.enterContext(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        self.await_condition(lambda: os.readlink(f"/proc/{host.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        there = f"nsenter --target {host.pid} --net"
        self.assertEqual(run(f"ip link add here type veth peer name there netns {host.pid}"), ("", 0))
        for prefix, name, address in [("", "here", "198.18.2.1"), (there, "there", "198.18.2.2")]:
            self.assertEqual(run(f"{prefix} ip address add {address}/24 dev {name}"), ("", 0))
            self.assertEqual(run(f"{prefix} ip link set {name} up"), ("", 0))
        for rights in ["", UNPRIVILEGED]:
            prefixes = [f"{rights} softroce run --iface here --", f"{there} {rights} softroce run --iface there --"]
            self.check(prefixes, "198.18.2.1", os.kill)


class Rsockets(Programs):
    def test_the_stock_programs_verify_their_data_in_each_mode(self) -> None:
        for options in ["rstream", "rstream -T b", "rstream -T a", "rstream -T r -B 4096", "riostream"]:
            line = f"{options} -T v -S 200000 -C 3 -I 2"
            with self.subTest(options):
                output = self.pair((line, RSTREAM_PORT, f"{line} -s ADDRESS"), LOCAL, "127.0.0.1")
                self.assertEqual((output.count("custom"), "softroce:" in output), (2, False), output)

    def test_rcopy_copies_a_file(self) -> None:
        folder = self.enterContext(tempfile.TemporaryDirectory())
        source, copy = Path(folder, "source"), Path(folder, "copy")
        source.write_bytes(random.randbytes(1_000_003))
        server = self.serve(f"{LOCAL} rcopy", "/port/1061d03")
        output, status = run(f"{LOCAL} rcopy {source} 127.0.0.1:{copy}")
        self.assertEqual((status, copy.read_bytes() == source.read_bytes()), (0, True), output)
        server.terminate()
        server.communicate()

    def test_they_behave_as_stream_sockets(self) -> None:
        output, status = run(f"{LOCAL} {build(type(self), 'rsockets')}")
        self.assertEqual(status, 0, output)
