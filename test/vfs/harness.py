"""What the tests of `weft vfs` and `weft top` share."""
import json
import os
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

WEFT = os.environ["WEFT"]
BUILD = Path(os.environ["top_builddir"])


def weft(*arguments, check=True):
    result = subprocess.run([WEFT, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert not check or (result.returncode, result.stderr) == (0, ""), result.stderr
    return result


def dump(pid):
    return json.loads(weft("vfs", "dump", "--json", pid).stdout)[str(pid)]


def read_tree(path):
    """A mounted directory in the form that dump gives, but with every value as text."""
    if path.is_dir():
        return {child.name: read_tree(child) for child in path.iterdir()}
    text = path.read_text()
    assert text.endswith("\n")
    return text[:-1]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def is_mounted(path):
    return f" {path} fuse.weft " in Path("/proc/self/mounts").read_text()


class Puppet:
    """A test program that takes commands."""

    def __init__(self, command, **options):
        self.errors = tempfile.TemporaryFile()
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                                        stderr=self.errors, bufsize=0, **options)
        self.pid = self.process.pid

    def tell(self, command, argument=""):
        if not isinstance(argument, bytes):
            argument = str(argument).encode()
        self.process.stdin.write(command.encode() + b"\0" + argument)
        answer = self.process.stdout.readline()
        assert answer, self.stderr()
        return int(answer)

    def stderr(self):
        return os.pread(self.errors.fileno(), os.fstat(self.errors.fileno()).st_size, 0).decode()

    def pages(self):
        """The path of its memfd."""
        return next((fd for fd in Path(f"/proc/{self.pid}/fd").iterdir()
                     if "weft-counters" in os.readlink(fd)), None)

    def kill(self):
        with self.process:
            self.process.kill()


class Case(unittest.TestCase):
    def start(self, *command, **options):
        puppet = Puppet(command, **options)
        self.addCleanup(puppet.errors.close)
        self.addCleanup(puppet.kill)
        return puppet

    def publisher(self, *arguments, **options):
        puppet = self.start(BUILD / "test/vfs/publisher", *arguments, **options)
        puppet.tell("top", "first")
        return puppet

    def mount_point(self):
        if not os.access("/dev/fuse", os.R_OK | os.W_OK) or not os.environ.get("HAVE_FUSE"):
            self.skipTest("needs libfuse3 and access to /dev/fuse")
        path = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(path.rmdir)
        self.addCleanup(lambda: is_mounted(path) and weft("vfs", "unmount", path, check=False))
        return path

    def mount(self):
        path = self.mount_point()
        weft("vfs", "mount", path)
        return path

    def daemon(self, path):
        daemon = self.start(WEFT, "vfs", "mount", "--foreground", path)
        eventually(lambda: is_mounted(path) and os.path.isdir(path))
        return daemon


def main():
    """Exits as automake expects: any skipped case makes the whole a skip."""
    result = unittest.main(exit=False, verbosity=2).result
    sys.exit(1 if not result.wasSuccessful() else 77 if result.skipped else 0)
