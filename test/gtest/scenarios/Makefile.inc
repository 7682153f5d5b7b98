EXTRA_DIST += test/gtest/scenarios/check.sh
.PHONY: check-finalize

if HAVE_GTEST
check_PROGRAMS += test/gtest/gtest_scenarios
TESTS += test/gtest/scenarios/check.sh
test_gtest_gtest_scenarios_CPPFLAGS = $(gtest_cppflags)
test_gtest_gtest_scenarios_LDADD = $(gtest_ldadd) lib/libucp.la
test_gtest_gtest_scenarios_LDFLAGS = $(test_gtest_gtest_ucp_LDFLAGS)
test_gtest_gtest_scenarios_SOURCES = \
	test/gtest/scenarios/scenario.h \
	test/gtest/scenarios/test_host.cc \
	test/gtest/scenarios/test_job.cc

# Ten thousand jobs that finalize, on each transport.
check-finalize: all-am test/gtest/gtest_scenarios
	$(srcdir)/test/gtest/scenarios/check.sh -f 'LongJob.*' shm tcp udp
endif
