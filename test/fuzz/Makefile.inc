# Fuzz targets; see fuzz.h. `make check` replays each briefly. `make fuzz` runs each under libFuzzer
# for FUZZ_SECONDS, and FUZZERS=test/fuzz/NAME picks one.
FUZZERS =
FUZZ_SECONDS = 30
fuzz_driver = test/fuzz/fuzz.h test/fuzz/replay.c
fuzz_ldadd = $(weft_layers) $(FUZZ_ENGINE)

FUZZERS += test/fuzz/tcp_stream test/fuzz/tcp_address
test_fuzz_tcp_stream_SOURCES = test/fuzz/tcp_stream.c $(fuzz_driver)
test_fuzz_tcp_stream_LDADD = $(fuzz_ldadd)
test_fuzz_tcp_address_SOURCES = test/fuzz/tcp_address.c $(fuzz_driver)
test_fuzz_tcp_address_LDADD = $(fuzz_ldadd)

FUZZERS += test/fuzz/address test/fuzz/rkey test/fuzz/greeting
FUZZERS += test/fuzz/messages test/fuzz/shm test/fuzz/settings
test_fuzz_address_SOURCES = test/fuzz/address.c test/fuzz/worker.h $(fuzz_driver)
test_fuzz_address_LDADD = $(fuzz_ldadd)
test_fuzz_rkey_SOURCES = test/fuzz/rkey.c test/fuzz/worker.h $(fuzz_driver)
test_fuzz_rkey_LDADD = $(fuzz_ldadd)
test_fuzz_greeting_SOURCES = test/fuzz/greeting.c test/fuzz/worker.h $(fuzz_driver)
test_fuzz_greeting_LDADD = $(fuzz_ldadd)
test_fuzz_messages_SOURCES = test/fuzz/messages.c test/fuzz/application.h $(fuzz_driver)
test_fuzz_messages_LDADD = $(fuzz_ldadd)
test_fuzz_shm_SOURCES = test/fuzz/shm.c test/fuzz/worker.h $(fuzz_driver)
test_fuzz_shm_LDADD = $(fuzz_ldadd)
test_fuzz_settings_SOURCES = test/fuzz/settings.c $(fuzz_driver)
test_fuzz_settings_LDADD = $(fuzz_ldadd)

FUZZERS += test/fuzz/dgram
test_fuzz_dgram_SOURCES = test/fuzz/dgram.c test/gtest/dgram/node.c $(fuzz_driver)
test_fuzz_dgram_LDADD = $(fuzz_ldadd)

FUZZERS += test/fuzz/pages
test_fuzz_pages_SOURCES = test/fuzz/pages.c $(vfs_tree_sources) $(fuzz_driver)
test_fuzz_pages_LDADD = $(fuzz_ldadd)

if HAVE_VERBS
FUZZERS += test/fuzz/ib_address
test_fuzz_ib_address_SOURCES = test/fuzz/ib_address.c $(fuzz_driver)
test_fuzz_ib_address_LDADD = libweft_ib.la $(fuzz_ldadd)

FUZZERS += test/fuzz/rdma
test_fuzz_rdma_SOURCES = test/fuzz/rdma.c test/fuzz/verbs.c test/fuzz/verbs.h $(fuzz_driver)
test_fuzz_rdma_LDADD = libweft_ib.la $(fuzz_ldadd)
endif

if HAVE_SIM
FUZZERS += test/fuzz/sim
test_fuzz_sim_SOURCES = test/fuzz/sim.c $(fuzz_driver)
test_fuzz_sim_LDADD = libweft_sim.la $(FUZZ_ENGINE)
endif

check_PROGRAMS += $(FUZZERS)
TESTS += $(FUZZERS)
EXTRA_DIST += test/fuzz/run.sh

.PHONY: fuzz
fuzz: $(FUZZERS)
	$(srcdir)/test/fuzz/run.sh $(FUZZ_SECONDS) $(FUZZERS)

clean-local: clean-fuzz
.PHONY: clean-fuzz
clean-fuzz:
	rm -rf fuzzing
