EXTRA_DIST += test/gtest/run.sh
.PHONY: check-long check-deaths

if HAVE_GTEST
# What a googletest program adds to its _CPPFLAGS and _LDADD. The library holds main().
gtest_cppflags = $(AM_CPPFLAGS) -I$(top_srcdir)/test/gtest $(GTEST_CFLAGS)
gtest_ldadd = test/gtest/libcommon.la $(GTEST_LIBS)

check_LTLIBRARIES += test/gtest/libcommon.la
test_gtest_libcommon_la_CPPFLAGS = $(gtest_cppflags)
test_gtest_libcommon_la_SOURCES = \
	test/gtest/common/main.cc \
	test/gtest/common/network.cc \
	test/gtest/common/network.h \
	test/gtest/common/test.cc \
	test/gtest/common/test.h \
	test/gtest/common/transports.cc \
	test/gtest/common/transports.h \
	test/gtest/ucp/fixture.cc \
	test/gtest/ucp/fixture.h

# The suite of the public interface links the shared library by the name that a client uses, which
# is also what lets the library find its modules.
check_PROGRAMS += test/gtest/gtest_ucp
TESTS += test/gtest/run.sh
test_gtest_gtest_ucp_CPPFLAGS = $(gtest_cppflags)
test_gtest_gtest_ucp_LDADD = $(gtest_ldadd) lib/libucp.la
test_gtest_gtest_ucp_LDFLAGS = -no-install -Wl,-rpath,$(abs_top_builddir)/lib
test_gtest_gtest_ucp_SOURCES = \
	test/gtest/ucp/test_am.cc \
	test/gtest/ucp/test_context.cc \
	test/gtest/ucp/test_datatype.cc \
	test/gtest/ucp/test_endpoint.cc \
	test/gtest/ucp/test_file.cc \
	test/gtest/ucp/test_listener.cc \
	test/gtest/ucp/test_network.cc \
	test/gtest/ucp/test_process.cc \
	test/gtest/ucp/test_request.cc \
	test/gtest/ucp/test_rma.cc \
	test/gtest/ucp/test_tag.cc \
	test/gtest/ucp/test_thread.cc

# Messages over 4 GiB and a million wake-ups: minutes, and 9 GiB of memory.
check-long: all-am test/gtest/gtest_ucp
	$(AM_TESTS_ENVIRONMENT) $(srcdir)/test/gtest/run.sh -f 'Long*'

# Times the report of a peer's death on every transport, so the machine should be quiet.
check-deaths: all-am test/gtest/gtest_ucp
	$(AM_TESTS_ENVIRONMENT) WEFT_TEST_TIMED=1 $(srcdir)/test/gtest/run.sh -f '*Death*'
endif
