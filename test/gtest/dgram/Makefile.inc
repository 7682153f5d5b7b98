if HAVE_GTEST
check_PROGRAMS += test/gtest/gtest_dgram
TESTS += test/gtest/gtest_dgram
test_gtest_gtest_dgram_CPPFLAGS = $(gtest_cppflags)
test_gtest_gtest_dgram_LDADD = $(gtest_ldadd) libweft_dgram.la libweft_ucs.la
test_gtest_gtest_dgram_SOURCES = \
	test/gtest/dgram/network.h \
	test/gtest/dgram/node.c \
	test/gtest/dgram/node.h \
	test/gtest/dgram/simulation.cc

test_gtest_gtest_uct_SOURCES += test/gtest/dgram/drivers.cc
endif
