"""The library is the one that loads, and programs find the device's files. tools/verbs/test runs this."""

import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from test_run import CLEAN, UNPRIVILEGED

PORT = "/sys/class/infiniband/softroce0/ports/1"
REAL = Path(subprocess.check_output(["cc", "-print-file-name=libibverbs.so"], text=True).strip()).resolve()
COUNTER = r"""
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
int main(void) {
    int devices = 0, contexts = 0;
    ibv_get_device_list(&devices);
    rdma_get_devices(&contexts);
    printf("%d %d\n", devices, contexts);
}
"""
OPENER = "import ctypes as c, sys; n = c.c_int(); c.CDLL(sys.argv[1]).ibv_get_device_list(c.byref(n)); print(n.value)"


class Shell(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def shell(self, line, **options):
        options = {"cwd": self.folder, "env": CLEAN, "capture_output": True, "text": True, "timeout": 120} | options
        return subprocess.run(["bash", "-c", line], check=False, **options)

    def quietly(self, line, **options):
        done = self.shell(line, **options)
        self.assertEqual((done.returncode, done.stderr), (0, ""), line)
        return done.stdout.strip()


class Loading(Shell):
    def count(self, linking="-libverbs -lrdmacm", prefix=""):
        self.quietly(f"cc -x c - -o count -L. {linking}", input=COUNTER)
        self.assertEqual(self.quietly(f"{prefix} softroce run -- ./count"), "1 1")

    def test_a_programs_own_copies_lose(self):
        for name in ["libibverbs.so.1", "librdmacm.so.1"]:
            shutil.copy(REAL.with_name(name), self.folder)
        self.count(f"-libverbs -lrdmacm -Wl,--disable-new-dtags,-rpath,{self.folder}")

    def test_a_copy_under_a_wheels_name_loses(self):
        name = "libibverbs-0af3"
        (self.folder / name).write_bytes(REAL.read_bytes().replace(b"libibverbs.so.1", name.encode()))
        self.count(f"-l:{name} -lrdmacm -Wl,-rpath,{self.folder}")
        self.assertIn(name, self.quietly("ldd count"))

    def test_dlopen_gives_us_under_every_name(self):
        bundled = shutil.copy(REAL, self.folder / "libibverbs-1de1263b.so.1.14.48.0")
        for name in ["libibverbs.so", "libibverbs.so.1", "librdmacm.so", REAL, bundled]:
            self.assertEqual(self.quietly(f"softroce run -- /usr/bin/python3 -c '{OPENER}' {name}"), "1")

    def test_other_libraries_are_found_by_their_callers_path_and_errors_are_kept(self):
        (self.folder / "own").mkdir()
        self.quietly("cc -shared -x c /dev/null -o own/libown.so")
        program = """#include <dlfcn.h>\n#include <stdio.h>\n#include <unistd.h>
        int main(void) { if (!dlopen("libown.so", RTLD_NOW)) return 1;
            dlopen("libnone.so", RTLD_NOW); access("/", R_OK); puts(dlerror()); }"""
        self.quietly("cc -x c - -o opener '-Wl,-rpath,$ORIGIN/own'", input=program)
        self.assertIn("libnone.so", self.quietly("softroce run --quiet -- ./opener"))

    def test_no_temporary_folder_is_needed(self):
        self.count(prefix="TMPDIR=/proc/none")

    def test_a_run_within_a_run_is_part_of_its_job(self):
        self.count(prefix="softroce run --")


class Files(Shell):
    def within(self, line, options="--iface near"):
        return self.quietly(f"{UNPRIVILEGED} softroce run {options} -- bash -c '{line}'")

    def test_the_node_is_a_character_device(self):
        self.within("for node in /dev/infiniband/*; do test -c $node -a -r $node -a -w $node || exit; done")

    def test_no_user_namespace_is_needed(self):
        forbid = "echo 0 >/proc/sys/user/max_user_namespaces"
        line = f"{forbid} && exec {UNPRIVILEGED} softroce run -- cat {PORT}/state"
        self.assertEqual(self.quietly(f"unshare --map-root-user sh -c '{line}'"), "4: ACTIVE")

    def test_gids_are_the_devices(self):
        listed = self.within(f"cd {PORT}; cat gids/1 gid_attrs/types/1 gid_attrs/ndevs/1; ls ../../device/net")
        self.assertEqual(listed.split("\n"), ["0000:0000:0000:0000:0000:ffff:c612:0001", "RoCE v2", "near", "near"])
        self.assertIn("Invalid argument", self.shell(f"softroce run -- cat {PORT}/gid_attrs/types/31").stderr)

    def test_tools_walk_the_tree_and_leave_it(self):
        found = self.within(
            "find /sys/class/infiniband -name link_layer; realpath /sys/class/infiniband/softroce0/../.."
        )
        self.assertEqual(found.split(), [f"{PORT}/link_layer", "/sys/class"])
        self.assertEqual(self.within(f"cd {PORT}; /bin/pwd; cd /proc/sys; /bin/pwd").split(), [PORT, "/proc/sys"])

    def test_files_are_not_written_or_made(self):
        for name in ["state", "new"]:
            self.assertEqual(self.shell(f"softroce run -- sh -c 'echo 1 >{PORT}/{name}'").returncode, 2)

    def test_counters_count_the_jobs_traffic(self):
        read = f"cat {PORT}/hw_counters/rx_write_requests {PORT}/counters/port_xmit_packets"
        wait = "until ss -nlx | grep -q /port/1061c06; do :; done"
        line = f"{read}; rping -s -C 3 2>&1 & {wait}; rping -c -a 127.0.0.1 -C 3 2>&1; wait; {read}"
        *before, writes, packets = map(int, re.findall(r"(?m)^\d+$", self.within(line, "")))
        self.assertEqual((before, writes, packets > 20), ([0, 0], 3, True))
