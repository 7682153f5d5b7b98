EXTRA_DIST += test/sim/sim.tap

if HAVE_SIM
TESTS += test/sim/sim.tap

if HAVE_GTEST
check_PROGRAMS += test/sim/gtest_sim
test_sim_gtest_sim_CPPFLAGS = $(gtest_cppflags)
test_sim_gtest_sim_LDADD = $(gtest_ldadd) -lmlx5 -libverbs
test_sim_gtest_sim_LDFLAGS = -no-install
test_sim_gtest_sim_SOURCES = \
	test/sim/driver.cc \
	test/sim/driver.h \
	test/sim/fixture.h \
	test/sim/test_rules.cc \
	test/sim/test_traffic.cc
endif
endif
