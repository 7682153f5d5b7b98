EXTRA_DIST += test/gtest/run.sh

if HAVE_GTEST
# What a googletest program adds to its _CPPFLAGS and _LDADD. The library holds main().
gtest_cppflags = $(AM_CPPFLAGS) -I$(top_srcdir)/test/gtest $(GTEST_CFLAGS)
gtest_ldadd = test/gtest/libcommon.la $(GTEST_LIBS)

check_LTLIBRARIES += test/gtest/libcommon.la
test_gtest_libcommon_la_CPPFLAGS = $(gtest_cppflags)
test_gtest_libcommon_la_SOURCES = \
	test/gtest/common/main.cc \
	test/gtest/common/test.cc \
	test/gtest/common/test.h \
	test/gtest/common/transports.cc \
	test/gtest/common/transports.h
endif
