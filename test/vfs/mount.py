#!/usr/bin/env python3
"""The filesystem, mounted for real."""
import errno
import os
import signal
import subprocess
from pathlib import Path

from harness import WEFT, Case, dump, eventually, is_mounted, main, read_tree, weft

FIRST = "test/top/first"
LOG_LEVEL = "ucs/global_opts/log_level"

# Some systems keep /dev/fuse for root, so the namespace gets a node with the usual mode.
AS_NOBODY = """
mount -t tmpfs -o mode=1777 scratch "$1" && cd "$1"
mknod -m 666 fuse c 10 229 && mount --bind fuse /dev/fuse
install "$2" weft
exec setpriv --reuid 65534 --regid 65534 --clear-groups sh -exc "$3" - "$4" "$5"
"""
USER_SESSION = f"""
mounted() {{ grep -q " $PWD/m fuse.weft .*user_id=65534" /proc/self/mounts; }}
becomes() {{ for _ in $(seq 600); do mounted && now=mounted || now=gone; [ $now = $1 ] && return; sleep 0.05; done; false; }}
trap 'mounted && ./weft vfs unmount m || :' EXIT
./weft vfs mount m
cat m/$1/command
echo info > m/$1/{LOG_LEVEL}
cat m/$1/{LOG_LEVEL}
[ ! -e m/$2 ]
./weft vfs unmount m
becomes gone
for signal in TERM KILL; do
    ./weft vfs mount --foreground m &
    becomes mounted
    [ -d m/$1 ]
    kill -$signal $!
    becomes gone
done
"""


def as_text(tree):
    return {name: as_text(entry) for name, entry in tree.items()} if isinstance(tree, dict) else str(tree)


def settle(root):
    """The kernel reports a close later. A daemon that ends first looks to ASan as if it leaked."""
    root.stat()


class Mount(Case):
    def test_processes_come_and_go(self):
        early = self.publisher()
        root = self.mount()
        late = self.publisher()
        self.assertLessEqual({str(early.pid), str(late.pid)}, set(os.listdir(root)))
        self.assertNotIn(str(os.getpid()), os.listdir(root))
        late.kill()
        early.tell("keep", 0)
        self.assertFalse({str(early.pid), str(late.pid)} & set(os.listdir(root)))
        self.assertFalse((root / str(late.pid)).exists())
        early.tell("top", "again")
        self.assertEqual(os.listdir(root / str(early.pid) / "test/top"), ["again"])

    def test_files_are_live_and_match_the_dump(self):
        publisher = self.publisher()
        top = self.mount() / str(publisher.pid)
        self.assertEqual((top / FIRST / "count").read_text(), "0\n")
        publisher.tell("bump", 0)
        self.assertEqual((top / FIRST / "count").read_text(), "1\n")
        publisher.tell("many", 1000)
        self.assertEqual(len(os.listdir(top / FIRST / "tx/queue")), 1000)
        publisher.tell("keep", 3)
        publisher.tell("top", b"../\n\xff")
        publisher.process.send_signal(signal.SIGSTOP)
        eventually(lambda: (top / "state").read_text() == "stopped\n")
        self.assertEqual(read_tree(top), as_text(dump(publisher.pid)))

    def test_log_level(self):
        publisher = self.publisher()
        top = self.mount() / str(publisher.pid)
        publisher.tell("log", "hidden")
        (top / LOG_LEVEL).write_text(" Debug \n")
        publisher.tell("log", "shown")
        self.assertEqual(publisher.stderr(), "weft: shown\n")
        for bad in "loud", "\n", "warn info", "warn\0", "warnwarnwarn", "w" * 1000:
            with self.assertRaises(OSError) as caught:
                (top / LOG_LEVEL).write_text(bad)
            self.assertEqual(caught.exception.errno, errno.EINVAL)
        self.assertEqual((top / LOG_LEVEL).read_text(), "debug\n")
        self.assertRaises(PermissionError, (top / FIRST / "count").write_text, "5")
        self.assertRaises(OSError, (top / FIRST / "count").unlink)

    def test_users_see_only_their_own(self):
        if os.geteuid() != 0:
            self.skipTest("needs root, to be two users")
        root = self.mount()
        mine, theirs = self.publisher("60001"), self.publisher("60002")

        def as_user(script):
            return subprocess.run(["sh", "-c", script], cwd=root, user=60001, capture_output=True, text=True)

        self.assertEqual((root / str(theirs.pid) / "command").read_text(), "publisher\n")
        self.assertEqual(as_user("ls").stdout, f"{mine.pid}\n")
        self.assertEqual(as_user(f"echo info > {mine.pid}/{LOG_LEVEL}").returncode, 0)
        for script in f"cat {theirs.pid}/command", f"ls {theirs.pid}", f"echo info > {theirs.pid}/{LOG_LEVEL}":
            self.assertNotEqual(as_user(script).returncode, 0, script)
        self.assertEqual([(root / str(p.pid) / LOG_LEVEL).read_text() for p in (mine, theirs)], ["info\n", "warn\n"])

    def test_ordinary_user_mounts(self):
        scratch = self.mount_point()
        if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"]).returncode:
            self.skipTest("needs root, to make a mount namespace")
        mine, theirs = self.publisher("65534"), self.publisher("60002")
        result = subprocess.run(["unshare", "--mount", "sh", "-exc", AS_NOBODY, "-", scratch, WEFT, USER_SESSION,
                                 str(mine.pid), str(theirs.pid)], capture_output=True, text=True, timeout=120)
        self.assertEqual((result.returncode, result.stdout), (0, "publisher\ninfo\n"), result.stderr)

    def test_process_killed_while_a_file_is_open(self):
        root = self.mount_point()
        daemon, publisher = self.daemon(root), self.publisher()
        inode = f" {publisher.pages().stat().st_ino} "
        maps = Path(f"/proc/{daemon.pid}/maps")
        with open(root / str(publisher.pid) / LOG_LEVEL, "r+b", buffering=0) as file:
            self.assertIn(inode, maps.read_text())
            publisher.kill()
            eventually(lambda: inode not in maps.read_text())
            self.assertEqual(file.read(), b"warn\n")
            self.assertRaises(OSError, file.write, b"info")

    def test_no_dead_mount_remains(self):
        root, publisher = self.mount_point(), self.publisher()
        # The daemon rightly goes on ignoring what a background job or nohup has it ignore.
        for ignorable in signal.SIGINT, signal.SIGHUP:
            signal.signal(ignorable, signal.SIG_DFL)
        for ending in signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, None:
            daemon = self.daemon(root)
            self.assertIn(str(publisher.pid), os.listdir(root))
            settle(root)
            if ending:
                daemon.process.send_signal(ending)
            else:
                weft("vfs", "unmount", f"{root}/")
            self.assertEqual(daemon.process.wait(60), -9 if ending == signal.SIGKILL else 0, daemon.stderr())
            eventually(lambda: not is_mounted(root))

    def test_stopped_daemon_delays_nobody(self):
        root = self.mount_point()
        daemon, publisher = self.daemon(root), self.publisher()
        self.assertIn(str(publisher.pid), os.listdir(root))
        daemon.process.send_signal(signal.SIGSTOP)
        for process in publisher, self.publisher():
            process.tell("many", 1000)
            process.process.stdin.close()
            self.assertEqual(process.process.wait(60), 0)

    def test_walk_survives_churn(self):
        root = self.mount_point()
        daemon, publisher = self.daemon(root), self.publisher()
        publisher.tell("churn")
        queues = root / str(publisher.pid) / FIRST / "tx/queue"
        for _ in range(200):
            try:
                for name in os.listdir(queues)[-3:]:
                    self.assertTrue(name.startswith((queues / name / "text").read_text().strip()))
            except FileNotFoundError:
                pass
        settle(root)
        daemon.process.terminate()
        self.assertEqual(daemon.process.wait(60), 0, daemon.stderr())

    def test_refusals_name_the_cause(self):
        root, plain = self.mount(), self.mount_point()
        for action, path, cause in (("mount", root, "mounted already"), ("unmount", plain, "not a Weft mount"),
                                    ("mount", __file__, "Not a directory"), ("mount", plain / "a/b", "No such file")):
            result = weft("vfs", action, path, check=False)
            self.assertEqual(result.returncode, 1)
            self.assertIn(cause, result.stderr)


main()
