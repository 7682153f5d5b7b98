EXTRA_DIST += test/gtest/uct/check.sh

if HAVE_GTEST
# The layers below UCP, linked in directly.
check_PROGRAMS += test/gtest/gtest_uct
TESTS += test/gtest/uct/check.sh
test_gtest_gtest_uct_CPPFLAGS = $(gtest_cppflags)
test_gtest_gtest_uct_LDADD = $(gtest_ldadd) libweft_uct.la libweft_ucs.la
test_gtest_gtest_uct_SOURCES = \
	src/ucp/race.c \
	test/gtest/ucp/race.cc \
	test/gtest/ucs/support.cc \
	test/gtest/uct/host.cc \
	test/gtest/uct/host.h \
	test/gtest/uct/internal.h \
	test/gtest/uct/shm.cc \
	test/gtest/uct/tcp.cc \
	test/gtest/uct/transport.cc
endif
