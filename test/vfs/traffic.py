#!/usr/bin/env python3
"""What real UCP processes show in a mounted filesystem and in `weft top`, after known traffic."""
import os
import re
import signal
import tempfile
import time
from pathlib import Path

from harness import BUILD, WEFT, Case, dump, eventually, main, read_tree, weft

MIB = 1 << 20
MANUAL = Path(os.environ["top_srcdir"], "docs/debugging.md").read_text()
DOCUMENTED = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL))))


def only(entries):
    entry, = entries.values()
    return entry


def file_names(tree):
    for name, entry in tree.items():
        if not isinstance(entry, dict):
            yield name
        elif name != "settings":
            yield from file_names(entry)


class Peers(Case):
    environment = os.environ

    def peer(self, transports, **settings):
        peer = self.start(BUILD / "test/vfs/peer", env={**self.environment, "UCX_TLS": transports, **settings})
        peer.card = self.enterContext(tempfile.NamedTemporaryFile()).name
        peer.tell("card", peer.card)
        return peer

    def pair(self, transports, **settings):
        """Two peers; the first has sent the second one empty message."""
        a = self.peer(transports, **settings)
        b = a if transports == "self" else self.peer(transports, **settings)
        a.tell("connect", b.card)
        self.exchange(a, b, 1, 0)
        return a, b

    def exchange(self, sender, receiver, count, length):
        receiver.tell("receive", f"{count} {length} 1")
        sender.tell("send", f"{count} {length} 1")
        sender.tell("wait")
        receiver.tell("wait")

    def context(self, peer):
        return dump(peer.pid)["ucp"]["context"]["test"]

    def worker(self, peer):
        return self.context(peer)["worker"]["main"]

    def ep(self, peer):
        return only(self.worker(peer)["ep"])

    def expect(self, read, **wanted):
        """Waits for these values, since the last acknowledgement may still be on its way."""
        deadline = time.monotonic() + 30
        while (found := {name: value for name, value in read().items() if name in wanted}) != wanted:
            if time.monotonic() > deadline:
                self.assertEqual(found, wanted)
            time.sleep(0.01)

    def check_counts(self, transports):
        """Returns the directories of the two endpoints."""
        root = self.mount()
        a, b = self.pair(transports, UCX_RNDV_THRESH="64k")
        self.exchange(a, b, 1000, 8)
        self.exchange(a, b, 7, 3000)
        self.exchange(a, b, 2, MIB)
        for command, argument in ("put", "3 100"), ("get", "4 50"), ("add", "5"), ("flush", ""), ("wait", ""):
            a.tell(command, argument)
        (ours,), (theirs,) = (root.glob(f"{peer.pid}/ucp/context/test/worker/main/ep/*") for peer in (a, b))
        size = str(8000 + 21000 + 2 * MIB)
        for ep, peer in (ours, b), (theirs, a):
            self.expect(lambda: read_tree(ep), state="connected", pending_requests="0", last_error="",
                        peer_name=self.worker(peer)["address_name"])
            self.assertEqual((ep / "transport").read_text().split("/")[0], transports.split(",")[0])
        self.expect(lambda: read_tree(ours), messages_sent="1010", bytes_sent=size, rendezvous_sent="2",
                    puts="3", put_bytes="300", gets="4", get_bytes="200", atomics="5", error_mode="peer",
                    transport_reason="the best that reaches the peer")
        self.expect(lambda: read_tree(theirs), messages_received="1010", bytes_received=size, rendezvous_received="2")
        if a is not b:
            self.expect(lambda: read_tree(ours), messages_received="0", bytes_received="0")
            self.expect(lambda: read_tree(theirs), messages_sent="0", puts="0")
        self.assertEqual(set(file_names(read_tree(root / str(a.pid)))) - DOCUMENTED, set())
        return ours, theirs


class Counts(Peers):
    def test_self(self):
        self.check_counts("self")

    def test_shm(self):
        for ep in self.check_counts("shm"):
            self.expect(lambda: only(read_tree(ep / "shm")), outstanding="0")

    def test_tcp(self):
        ours, theirs = (only(read_tree(ep / "socket")) for ep in self.check_counts("tcp"))
        self.assertEqual((ours["tx"]["bytes"], ours["local_address"]), (theirs["rx"]["bytes"], theirs["remote_address"]))

    def test_udp(self):
        for ep in self.check_counts("udp"):
            self.expect(lambda: only(read_tree(ep / "dgram")), outstanding="0")


class Rdma(Peers):
    """On the software adapter, whose trace says what each QP really did."""

    def setUp(self):
        if "  sim " not in weft("--help").stdout or not (BUILD / "lib/weft/ib.so").exists():
            self.skipTest("needs rdma-core")
        self.fabric = self.start(WEFT, "sim", "--trace", "--mtu=1024", "sh", "-c", "env -0; printf END; cat")
        self.addCleanup(self.fabric.process.wait)
        self.addCleanup(self.fabric.process.stdin.close)
        text = b""
        while not text.endswith(b"\0END"):
            text += self.fabric.process.stdout.read(1 << 16) or self.fail(self.fabric.stderr())
        self.environment = dict(item.split("=", 1) for item in os.fsdecode(text).split("\0")[:-1])
        self.environment["UCX_NET_DEVICES"] = "mlx5_0:1"

    def traced(self, qp, tracked):
        """What the QP's files should say, by the adapter's account."""
        trace = self.fabric.stderr()
        wqes = re.findall(rf"QP {qp.name}: WQE (\d+): (\w+) (\d+) bytes, PSN (\w+) \+ (\d+)", trace)
        names = ["probe" if (name, size) == ("WRITE", "0") else name for _, name, size, _, _ in wqes]
        files = {"qp_num": qp.name, "state": "RTS", "path_mtu": 1024, "errors": 0, "outstanding": 0,
                 "bytes": sum(int(wqe[2]) for wqe in wqes),
                 "completions": len(re.findall(rf"CQE \d+: send QP {qp.name} ", trace)),
                 "wqes/write": names.count("WRITE"), "wqes/read": names.count("READ"),
                 "wqes/mmo": names.count("MMO"), "wqes/*": len(wqes)}
        if tracked:
            files["next_wqe_psn"] = (int(wqes[-1][3], 0) + int(wqes[-1][4])) % (1 << 24)
        return files

    def check_qp(self, qp, tracked):
        def differences():
            wanted = self.traced(qp, tracked)
            found = {name: (qp / name).read_text().strip() for name in wanted if "*" not in name}
            found["wqes/*"] = str(sum(map(int, read_tree(qp / "wqes").values())))
            return {"differences": {name: (found[name], value) for name, value in wanted.items()
                                    if found[name] != str(value)}}

        self.expect(differences, differences={})
        self.assertEqual((qp / "next_wqe_psn").exists(), tracked)

    def check_rc(self, transport):
        for ep in self.check_counts(transport):
            qp, = ep.glob("qp/*")
            self.check_qp(qp, tracked=True)
            self.assertGreater(sum(map(int, read_tree(qp / "doorbells").values())), 0)

    def test_rc_mlx5(self):
        self.check_rc("rc_mlx5")

    def test_rc_verbs(self):
        self.check_rc("rc_verbs")

    def test_dc_mlx5(self):
        for ep in self.check_counts("dc_mlx5"):
            qps = {qp: read_tree(qp) for qp in ep.parents[1].glob("rdma/*/qp/*")}
            target, = (qp for qp in qps if qps[qp]["state"] == "RTR")
            self.assertNotIn("next_wqe_psn", qps.pop(target))
            self.assertTrue(qps)
            for initiator in qps:
                self.check_qp(initiator, tracked=False)

    def test_gga_mlx5(self):
        ep, theirs = self.check_counts("rc_mlx5,gga_mlx5")
        engines = [qp for end in (ep, theirs) for qp in end.glob("qp/*") if (qp / "wqes/mmo").read_text() != "0\n"]
        self.assertTrue(engines)
        for qp in engines:
            self.check_qp(qp, tracked=True)

    def test_ud_verbs(self):
        for ep in self.check_counts("ud_verbs"):
            self.expect(lambda: only(read_tree(ep / "dgram")), outstanding="0")


class State(Peers):
    def test_context_and_listener(self):
        peer = self.peer("tcp,shm", UCX_RNDV_THRESH=" 8 kb")
        self.expect(lambda: self.context(peer)["settings"], UCX_TLS="tcp,shm", UCX_RNDV_THRESH="8K")
        self.assertEqual(self.context(peer)["mapped"], {"num_regions": 1, "total_size": 4 * MIB})
        self.expect(lambda: self.worker(peer), transports="shm, tcp", thread_mode="single", num_all_eps=0)
        peer.tell("listen")
        listener = only(self.worker(peer)["listener"])
        self.assertEqual(listener["ip"], "127.0.0.1")
        client = self.peer("tcp,shm")
        client.tell("dial", listener["port"])
        self.expect(lambda: self.ep(client), remote_address=listener, state="connected")
        self.assertEqual(self.ep(peer)["remote_address"], self.ep(client)["local_address"])

    def test_queues_show_their_oldest_tags(self):
        a, b = self.pair("shm")
        for tag in range(6):
            a.tell("send", f"1 8 {0x10 + tag}")
            b.tell("receive", f"1 8 {0x20 + tag}")
        a.tell("send", f"1 {MIB} 9")
        self.expect(lambda: self.worker(b), application="polling",
                    unexpected={"depth": 7, "tags": "0x10 0x11 0x12 0x13"},
                    posted={"depth": 6, "tags": "0x20 0x21 0x22 0x23", "masks": " ".join(["0x" + 16 * "f"] * 4)})
        self.expect(lambda: self.worker(a), pending_requests=1)
        self.expect(lambda: self.ep(a), pending_requests=1)
        self.assertNotIn("PPPP", weft("vfs", "dump", a.pid, b.pid).stdout)

    def test_deep_queue_of_an_application_that_never_polls(self):
        peer = self.peer("shm")
        peer.tell("away")
        for depth in 30000, 60000:
            peer.tell("receive", "30000 8 5")
            self.expect(lambda: self.worker(peer)["posted"], depth=depth)
        self.assertEqual(self.worker(peer)["application"], "away")

    def test_thousands_of_endpoints(self):
        peer, _ = self.pair("self")
        peer.tell("greet", "3000 8 2")
        peer.tell("wait")
        self.assertEqual(sum(ep["bytes_sent"] == 8 for ep in self.worker(peer)["ep"].values()), 3000)

    def test_stall_and_failure(self):
        a, b = self.pair("shm")
        b.process.send_signal(signal.SIGSTOP)
        eventually(lambda: dump(b.pid)["state"] == "stopped")
        a.tell("send", "20000 1000 2")
        self.assertEqual(self.ep(a)["stalls"], 1)
        self.assertGreater(self.ep(a)["pending_requests"], 0)
        b.kill()
        self.expect(lambda: self.ep(a), state="failed", pending_requests=0)
        self.assertRegex(self.ep(a)["last_error"], "^shm/")
        self.expect(lambda: self.worker(a)["counters"], ep_creations=1, ep_failures=1, ep_closures=0)


class Top(Peers):
    def setUp(self):
        if "  top " not in weft("--help").stdout:
            self.skipTest("needs ncurses")

    def test_points_out_what_is_stuck(self):
        (sender, mismatched), (idle, patient), (busy, _) = self.pair("shm"), self.pair("tcp"), self.pair("shm")
        sender.tell("send", f"1 {MIB} 0x2a")
        mismatched.tell("receive", f"1 {MIB} 0x2b")
        patient.tell("receive", "1 8 7")
        busy.tell("send", f"1 {MIB} 0x2a")
        top = self.start(WEFT, "top", "--delay=0.2")
        screens = ("".join(iter(lambda: top.process.stdout.readline().decode(), "\n")) for _ in range(300))

        def rows(peer):
            return re.search(rf"^ *{peer.pid} .*\n(?: {{8}}.*\n)*", screen, re.M)[0]

        for screen in screens:
            busy.tell("send", "1 8 1")
            if all(" for " in rows(peer) for peer in (sender, mismatched, patient)):
                break
        self.assertRegex(rows(sender), r"shm +connected +0 +0 +0 +0 +1\n +\^ STUCK for \d+ s: requests are waiting")
        self.assertRegex(rows(mismatched), r"STUCK for \d+ s: wants tag 0x2b, has 0x2a\n")
        self.assertRegex(rows(patient), r"\^ waiting for \d+ s to receive tag 0x7\n")
        self.assertNotIn("^", rows(idle) + rows(busy))
        self.assertLess(screen.index(rows(mismatched)), screen.index(rows(idle)))

    def test_rates(self):
        a, b = self.pair("shm")
        top = self.start(WEFT, "top", "--delay=0.2")
        top.process.stdout.readline()
        self.exchange(a, b, 1, 100000)
        for line in top.process.stdout:
            words = line.decode().split()
            if words[:1] == [str(a.pid)] and words[-4] != "0":
                break
        messages, size = (float(word.replace("k", "e3")) for word in words[-5:-3])
        self.assertLessEqual(size, 100000 / 0.2)
        self.assertAlmostEqual(messages, size / 100000, delta=0.51)
        self.assertEqual(words[-3:], ["0", "0", "0"])


main()
