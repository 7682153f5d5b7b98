#!/usr/bin/env python3
"""The publisher and the reader, through `weft vfs dump`."""
import json
import os
import random
import re
import resource
import signal

from harness import Case, dump, eventually, main, weft

FIRST = {"count": 0, "tx": {"byte": 255, "credit": -2}, "psn": 0x345678,
         "address": "0xffffffffffffffff", "text": "first"}
SAMPLE = re.compile(r'(weft_\w+)\{(?:[a-zA-Z]\w*="(?:[ !#-\[\]-~]|\\\\|\\")*",?)+\} -?\d+')


def tops(pid):
    return dump(pid)["test"]["top"]


def queues(pid):
    return tops(pid)["first"]["tx"].get("queue", {})


class Dump(Case):
    def scrape(self, *pids):
        """The samples, checked against the rules of the format."""
        families, samples = [], []
        for line in weft("vfs", "dump", "--prometheus", *pids).stdout.splitlines():
            if line.startswith("# TYPE "):
                families.append(line.split()[2])
            else:
                self.assertEqual(SAMPLE.fullmatch(line)[1], families[-1])
                labels = re.findall(r'[{,](\w+)="(?:[^"\\]|\\.)*"', line)
                self.assertEqual(len(labels), len(set(labels)))
                samples.append(line)
        self.assertEqual(len(families), len(set(families)))
        self.assertEqual(len(samples), len({line.rsplit(" ", 1)[0] for line in samples}))
        return samples

    def test_every_type_in_every_format(self):
        one, other = self.publisher(env={**os.environ, "PMI_RANK": "7"}), self.publisher()
        tree = dump(one.pid)
        self.assertIn(tree.pop("state"), ("running", "sleeping"))
        self.assertEqual(tree, {"mpi_rank": 7, "command": "publisher", "test": {"top": {"first": FIRST}},
                                "ucs": {"global_opts": {"log_level": "warn"}}})
        self.assertNotIn("mpi_rank", dump(other.pid))
        self.assertIn("  test/\n    top/\n      first/\n        count: 0\n        tx/\n          byte: 255\n",
                      weft("vfs", "dump", one.pid).stdout)
        one.tell("inner", "a")
        one.tell("inner", "b")
        samples = self.scrape(one.pid, other.pid, one.pid)
        labels = f'pid="{one.pid}",rank="7",top="first"'
        self.assertIn(f"weft_top_tx_credit{{{labels}}} -2", samples)
        self.assertIn(f'weft_top_text_info{{{labels},value="first"}} 1', samples)
        self.assertIn(f'weft_queue_count{{{labels},queue="a",level3="b"}} 2', samples)
        self.assertLessEqual({str(one.pid), str(other.pid)},
                             json.loads(weft("vfs", "dump", "-j").stdout).keys())

    def test_names_stay_text(self):
        publisher = self.publisher()
        names = {b"../up": r"\x2e\x2e\x2fup", b".": r"\x2e", b"": "unnamed", b'"},x="\\': r'"},x="\x5c',
                 b"\x1b[2J\n\xff": r"\x1b[2J\x0a\xff", b"%s%n": "%s%n", b"x" * 99: "x" * 39}
        for name in [*names, b"first"]:
            publisher.tell("top", name)
        found = tops(publisher.pid)
        twin, = found.keys() - {"first", *names.values()}
        self.assertRegex(twin, r"^first~\d+$")
        self.assertEqual(len(found), len(names) + 2)
        self.assertEqual(found["x" * 39]["text"], "x" * 16)
        self.assertRegex(weft("vfs", "dump", publisher.pid).stdout, r"\A[ -~\n]*\Z")
        self.scrape(publisher.pid)

    def test_stopped_process(self):
        publisher = self.publisher()
        publisher.tell("bump", 0)
        publisher.process.send_signal(signal.SIGSTOP)
        eventually(lambda: dump(publisher.pid)["state"] == "stopped")
        self.assertEqual(tops(publisher.pid)["first"]["count"], 1)

    def test_orphans_are_not_adopted_by_a_reused_slot(self):
        publisher = self.publisher()
        publisher.tell("top", "parent")
        publisher.tell("inner", "child")
        publisher.tell("remove", 1)
        publisher.tell("top", "next")
        self.assertEqual(tops(publisher.pid), {"first": FIRST, "next": {**FIRST, "count": 3, "text": "next"}})

    def test_memory_follows_the_records(self):
        publisher = self.publisher()
        pages = publisher.pages()
        self.assertLessEqual(pages.stat().st_blocks * 512, resource.getpagesize())
        publisher.tell("many", 10000)
        full = pages.stat()
        publisher.tell("keep", 1)
        self.assertLess(pages.stat().st_blocks, full.st_blocks / 10)
        self.assertEqual(queues(publisher.pid), {})
        publisher.tell("many", 10000)
        self.assertEqual(pages.stat().st_size, full.st_size)
        self.assertEqual({name: queue["count"] for name, queue in queues(publisher.pid).items()},
                         {str(i): i for i in range(1, 10001)})
        publisher.tell("keep", 0)
        self.assertIsNone(publisher.pages())
        publisher.tell("top", "first")
        self.assertEqual(tops(publisher.pid), {"first": FIRST})

    def test_child_has_its_own_pages(self):
        publisher = self.publisher()
        publisher.tell("many", 1000)
        before = tops(publisher.pid)
        child = publisher.tell("fork")
        publisher.tell("bump", 0)
        publisher.tell("bump", 1000)
        self.assertEqual(weft("vfs", "dump", child, check=False).returncode, 1)
        publisher.tell("top", "mine")
        publisher.tell("remove", 0)
        publisher.tell("remove", 1000)
        self.assertEqual(list(tops(child)), ["mine"])
        self.assertEqual(publisher.tell("exit"), publisher.pid)
        self.assertEqual(tops(publisher.pid), before)

    def test_private_memory_when_no_file_can_grow(self):
        publisher = self.publisher(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
        for command, argument in ("many", 2000), ("keep", 1), ("many", 2000), ("keep", 0), ("top", "again"):
            publisher.tell(command, argument)
        self.assertIn("not using Weft", weft("vfs", "dump", publisher.pid, check=False).stderr)

    def test_reused_descriptor_is_left_alone(self):
        publisher = self.publisher()
        descriptor = publisher.pages()
        publisher.tell("replace", descriptor.name)
        publisher.tell("many", 2000)
        publisher.tell("keep", 0)
        self.assertEqual(descriptor.stat().st_size, 0)

    def test_pages_do_not_become_stderr(self):
        self.assertGreater(int(self.publisher(preexec_fn=lambda: os.close(2)).pages().name), 2)

    def test_churn_never_mixes_two_records(self):
        publisher = self.publisher()
        publisher.tell("churn")
        publisher.tell("churn")
        eventually(lambda: queues(publisher.pid))
        for _ in range(20):
            for name, queue in queues(publisher.pid).items():
                self.assertTrue(name.startswith(queue.get("text", "")), (name, queue))

    def test_scribbled_pages(self):
        publisher, chance = self.publisher(), random.Random(1)
        publisher.tell("many", 8)
        with open(publisher.pages(), "r+b", buffering=0) as pages:
            self.assertRaises(PermissionError, pages.truncate, 0)
            original = pages.read(4096)
            for _ in range(30):
                spoilt = bytearray(original)
                for _ in range(40):
                    spoilt[chance.randrange(16, len(spoilt))] = chance.randrange(256)
                os.pwrite(pages.fileno(), spoilt, 0)
                self.assertRegex(weft("vfs", "dump", publisher.pid).stdout, r"\A[ -~\n]+\Z")
                self.assertIn("command", dump(publisher.pid))

    def test_bad_arguments(self):
        for arguments, cause in ((["dump", "1x"], "not a process id"), (["mount"], "one directory"),
                                 (["dump", "-j", "-p"], "one format"), (["list"], "not mount, unmount or dump")):
            result = weft("vfs", *arguments, check=False)
            self.assertEqual(result.returncode, 64)
            self.assertIn(cause, result.stderr)


main()
