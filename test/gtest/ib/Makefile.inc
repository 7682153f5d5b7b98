EXTRA_DIST += test/gtest/ib/check.sh

if HAVE_GTEST
if HAVE_GGA
check_PROGRAMS += test/gtest/gtest_ib
TESTS += test/gtest/ib/check.sh
test_gtest_gtest_ib_CPPFLAGS = $(gtest_cppflags)
test_gtest_gtest_ib_LDADD = $(gtest_ldadd) libweft_ib.la $(weft_layers)
test_gtest_gtest_ib_SOURCES = \
	test/gtest/ib/endpoints.cc \
	test/gtest/ib/inside.c \
	test/gtest/ib/inside.h \
	test/gtest/ib/silence.cc \
	test/gtest/ib/transports.cc \
	test/gtest/uct/host.cc
endif
endif
